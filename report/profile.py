"""A profile in the terminal. Names and notes come from the candidate, so they stay plain text."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from flopsmith.profiler.profile import Profile
from flopsmith.profiler.text import conclusion, finding_title, headline, pillars
from flopsmith.report.text import printable


def show_profile(profile: Profile, console: Console) -> None:
    console.print(Text(headline(profile), style="bold"), end="\n\n")
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for name, facts in pillars(profile).items():
        table.add_row(name, Text(printable("\n".join(facts))))
    table.add_row("Diagnosis", Text(conclusion(profile), "green" if profile.at_floor else ""))
    console.print(table)
    for rank, finding in enumerate(profile.findings, start=1):
        console.print(Text(f"\n{rank}. {finding_title(finding)}", style="bold yellow"))
        explanation = printable(f"{finding.evidence}\n{finding.advice}")
        console.print(Padding.indent(Text(explanation), 3))
    for note in profile.notes:
        console.print(Text(f"\nNote: {printable(note)}", style="dim"))
