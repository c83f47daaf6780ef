"""The findings as one HTML page, which needs no other file and no script."""

import base64
import io
from collections.abc import Mapping
from html import escape

from .catalogue import CLAIMS
from .verdicts import DRIFT, SIGMAS, Finding

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2.5rem; border-top: 1px solid #ccc; padding-top: 1rem; }
table { border-collapse: collapse; width: 100%; margin: 1rem 0; }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem;
         border-bottom: 1px solid #e3e3e3; }
img { display: block; max-width: 100%; margin: 1rem auto; }
b.holds, b.undecided, b.fails { padding: .1rem .5rem; border-radius: .3rem; font-size: 1rem; }
.holds { color: #0b5323; background: #d9f2e0; }
.undecided { color: #664500; background: #fdf0cd; }
.fails { color: #8c1212; background: #fbdcdc; }
.note { border-left: 3px solid #c99700; padding-left: .8rem; }
"""
_READING = (
    "An experiment can refute a claim, but never prove it: “holds” means that every check passed "
    "at these sizes. “Undecided” means that the sampling error is too large to tell, or that the "
    f"experiment could not be run. Intervals are ±{SIGMAS:g} standard errors. A ratio counts as "
    f"bounded if its exponent in N is within {DRIFT:g} of 0."
)


def _badge(verdict: str) -> str:
    return f'<b class="{verdict}">{verdict}</b>'


def _table(head: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = ["".join(f"<th>{cell}</th>" for cell in head)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return "<table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"


def _section(name: str, finding: Finding) -> str:
    claim = CLAIMS[name]
    parts = [
        f'<h2 id="{name}">{escape(claim.source)} {_badge(finding.verdict)}</h2>',
        f"<p><em>{escape(claim.statement)}</em></p>",
        f"<p>{escape(finding.method)}</p>",
    ]
    if finding.figure is not None:
        finding.figure.savefig(image := io.BytesIO(), format="png", metadata={"Software": None})
        source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
        parts.append(f'<img alt="The experiment for {escape(claim.source)}" src="{source}">')
    rows = [(escape(c.statement), escape(c.measured), _badge(c.verdict)) for c in finding.checks]
    parts.append(_table(("Check", "Measured", "Verdict"), rows))
    return "\n".join(parts + [f'<p class="note">{escape(note)}</p>' for note in finding.notes])


def render(findings: Mapping[str, Finding], setting: str) -> str:
    """The page. `setting` describes the run, in plain text."""
    summary = [
        (f'<a href="#{name}">{escape(CLAIMS[name].source)}</a>', name, _badge(finding.verdict))
        for name, finding in findings.items()
    ]
    title = "Projected Gaussian SVGD: the paper’s claims, tested"
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n<h1>{title}</h1>",
            f"<p>{escape(setting)}</p>\n<p>{_READING}</p>",
            _table(("Claim", "Name", "Verdict"), summary),
            *(_section(name, finding) for name, finding in findings.items()),
            "</body>\n</html>\n",
        ]
    )
