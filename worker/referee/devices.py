"""What the judge needs to know to share out the GPUs. A referee works on the first that it sees."""

import torch


def card_id() -> str:
    """The same in every process and container, however the cards are numbered there."""
    return str(torch.cuda.get_device_properties(0).uuid)


def twins() -> list[int]:
    """The numbers of the cards of the same model as the first."""
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    models = [(card.name, card.multi_processor_count) for card in cards]
    return [number for number, model in enumerate(models) if model == models[0]]


def memory_in_use() -> float:
    """The share of the card's memory that is taken, by whomever."""
    free, total = torch.cuda.mem_get_info()
    return 1 - free / total
