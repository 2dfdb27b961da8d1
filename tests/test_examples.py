"""The examples and the manual's code run, and so does the package once built."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ROOT, python

RESULTS = {
    "fashion_mnist": "Test accuracy", "online": "Test accuracy", "traffic_signs": "Test accuracy",
    "crepe": "Test accuracy", "detection": "Test accuracy", "vae": "Test bound", "gan": "generated: ",
    "finetune_gpt2": "Held-out perplexity", "finetune_lora": "Without canter: ", "word_model": "Test perplexity",
    "optuna_search": "Best loss",
}  # fmt: skip
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("name", RESULTS)
def test_an_example_runs(name):
    assert RESULTS[name] in python(ROOT / f"examples/{name}.py", "--steps", 2).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    assert python("page.py", cwd=tmp_path).returncode == 0


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r'(?<!")\]\((?!http)([^)#]+)', page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_a_wheel_built_from_the_source_archive_runs_by_itself(tmp_path):
    python("-m", "build", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert {"canter/py.typed", "canter/report/page.css", "canter/demo/CREDIT.md"} <= set(
        zipfile.ZipFile(wheel).namelist()
    )
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    code = "import canter.demo; print(canter.__file__, len(canter.demo.digits()[1]))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site", text=True)
    assert output.split() == [str(tmp_path / "site/canter/__init__.py"), "1797"]
