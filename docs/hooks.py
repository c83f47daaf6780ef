"""What MkDocs needs beyond docs/: the README, the changelog, the notebooks and the API page."""

import ast
import re
from pathlib import Path

import griffe
import markdown
from markdown.inlinepatterns import SimpleTextInlineProcessor
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]

# The API page's sections, by the module or subpackage that defines a name.
SECTIONS = {
    "Gaussians and targets": ("_gaussian", "_potentials"),
    "Models and fits": ("_models", "_fit", "_sensitivity"),
    "Flows and kernels": ("_flow", "_kernels"),
    "Distances": ("_wasserstein", "_sup"),
    "Studies": ("_studies", "_designs"),
    "Geometry": ("_geometry", "_mobility", "_operators"),
    "Constants and bounds": ("_stability",),
    "Plots": ("_plots",),
    "Failure": ("_results",),
}


def api_page():
    """An entry for every name in the package's stub. A new subpackage gets its own section."""
    titles = {module: title for title, modules in SECTIONS.items() for module in modules}
    entries = {title: [] for title in SECTIONS}
    for line in ast.parse((ROOT / "gsvgd_jax/__init__.pyi").read_text(encoding="utf-8")).body:
        module = line.module.split(".")[0]
        section = entries.setdefault(titles.get(module, module.strip("_").capitalize()), [])
        section += [f"::: gsvgd_jax.{name.name}" for name in line.names]
    intro = "The examples assume `jax`, `jax.numpy as jnp` and `gsvgd_jax as gs`, with x64 on."
    sections = ("\n\n".join([f"## {title}", *names]) for title, names in entries.items())
    return "\n\n".join(["# API", intro, *sections])


class FenceExamples(griffe.Extension):
    """Markdown would read a doctest's >>> as a quotation."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            fenced = r"```pycon\n\g<0>\n```"
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", fenced, obj.docstring.value)


class Stars(markdown.Extension):
    """The star of ρ* or H* starts no emphasis."""

    def extendMarkdown(self, md):
        after_a_symbol = r"(?<=\w)(?<![A-Za-z]{2})(\*)"
        md.inlinePatterns.register(SimpleTextInlineProcessor(after_a_symbol), "star", 65)


def on_config(config):
    config.markdown_extensions.append(Stars())


def on_files(files, config):
    pages = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"}
    for page, source in pages.items():
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    files.append(File.generated(config, "api.md", content=api_page()))
    for path in (ROOT / "LICENSE", *ROOT.glob("notebooks/*.ipynb")):
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=path))


def on_page_markdown(text, **_):
    """In the site, what lies beside docs/ lies inside it."""
    return text.replace("](../", "](").replace("](CHANGELOG.md", "](changelog.md")
