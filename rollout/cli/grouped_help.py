"""Help with headings, for a command with many options."""

from collections.abc import Mapping, Sequence

import click

from .flags import flag_of as flag_of


def grouped(groups: Mapping[str, Sequence[str]], rest: str) -> type[click.Command]:
    """Each flag is under the first heading that lists it, or else under `rest`."""

    class Grouped(click.Command):
        def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
            left = {flag_of(each): each.get_help_record(ctx) for each in self.get_params(ctx)}
            for heading, flags in {**groups, rest: list(left)}.items():
                with formatter.section(heading):
                    formatter.write_dl([row for it in flags if (row := left.pop(it, None))])

    return Grouped
