"""The real referee, taking turns on a card that is not there."""

from flopsmith.worker import serve
from flopsmith.worker.process.turn import Turn


def turn_on_a_card(line):
    turn = Turn(line)
    turn.use("stand-in-0", settle=lambda: None)
    return turn


if __name__ == "__main__":
    serve.Turn = turn_on_a_card
    serve.main()
