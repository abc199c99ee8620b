import subprocess
import sys

import pytest

from sm_launch.bundle import requirements_file
from sm_launch.checks.script import bundle_contents
from sm_launch.planning.draft import draft
from sm_launch.spec import make_spec
from tests.support import write

FILES = {
    "more/base.txt": "numpy\n-c ../pins.txt\n",
    "pins.txt": "numpy<3\n",
    "lib/setup.py": "",
    "a-1-py3-none-any.whl": "",
}
GOOD = [
    "# a comment \\\nnumpy  # and another",
    "datasets[audio] >= 2.14, <3 ; python_version >= '3.8'",
    "numpy (>=1.2)",
    "numpy==1.26.4 \\\n    --hash=sha256:abc \\\n    --hash sha256:def",
    "--extra-index-url https://example.com/simple\n--pre\n-f ./wheels\n--no-binary :all:",
    "-i https://${USER}:${PASSWORD}@example.com/simple",
    "--extra-index https://example.com/simple",
    "-r more/base.txt",
    "--requirement=pins.txt",
    "peft @ git+https://example.com/peft.git@main",
    "peft@https://example.com/peft.zip ; sys_platform == 'linux'",
    "git+https://example.com/peft.git#egg=peft",
    "-e git+https://example.com/peft.git#egg=peft",
    "./lib[extra]",
    "-e lib",
    "- pip passes over this",
    "a-1-py3-none-any.whl",
]
BAD = [
    "torch=2.1",
    "pip install datasets",
    "numpy pandas",
    "numpy 1.26",
    "numpy,",
    "numpy#comment",
    "datasets[audio",
    "numpy; python_version >= 3.8",
    "numpy --no-deps",
    "--upgrade",
    "--index-url",
    "numpy --hash=abc",
    "-r missing.txt",
    "-r requirements.txt",
    "-e numpy",
    "./nowhere",
    "<<<<<<< HEAD",
    "numpy\u200b",
]
_ASK_PIP = """
import sys
from pip._internal.network.session import PipSession
from pip._internal.req.constructors import install_req_from_parsed_requirement as make
from pip._internal.req.req_file import parse_requirements
session = PipSession()
for text in sys.argv[1:]:
    open("requirements.txt", "w", encoding="utf-8").write(text)
    try:
        [make(each) for each in parse_requirements("requirements.txt", session)]
        print("takes")
    except Exception:
        print("refuses")
"""


@pytest.fixture
def found(check):
    def run(name, text, **keys):
        return [each for each in check("pass", {**FILES, "requirements.txt": text}, **keys) if each.check == name]

    return run


def test_the_real_pip_agrees_on_every_line(tmp_path):
    for name, text in FILES.items():
        write(tmp_path / name, text)
    # Its limit on recursion would be reached slowly.
    bad = [text for text in BAD if text != "-r requirements.txt"]
    told = subprocess.run([sys.executable, "-c", _ASK_PIP, *GOOD, *bad], cwd=tmp_path, capture_output=True, text=True)
    verdicts = dict(zip([*GOOD, *bad], told.stdout.split(), strict=True))
    assert verdicts == dict.fromkeys(GOOD, "takes") | dict.fromkeys(bad, "refuses")


def test_lines_that_pip_takes_pass(found):
    assert not found("requirements", "\n".join([*GOOD, "numpy==${VERSION}", "/opt/wheels/b-1-py3-none-any.whl"]))


@pytest.mark.parametrize("line", BAD)
def test_a_line_that_pip_cannot_parse_is_refused_with_its_number(found, line):
    (finding,) = found("requirements", f"tqdm \\\n  >=4\n\n{line}\n")
    assert finding.severity == "error"
    assert "requirements.txt, line 4" in finding.message


def test_messages_give_the_fix_and_no_password(found):
    assert found("requirements", "torch=2.1")[0].fix == "Write torch==2.1."
    assert found("requirements", "numpy>=1.9.*")[0].severity == "warning"
    assert "swordfish" not in str(found("requirements", "--indx https://me:swordfish@example.com")[0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_included_files_are_read_in_their_encodings(encoding):
    contents = {"requirements.txt": "-r a/b.txt\r\n".encode(encoding), "a/b.txt": "tqdm\r\nx=1".encode(encoding)}
    assert [line.place for line in requirements_file.read(contents) if line.fault] == ["a/b.txt, line 2"]


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("torch==2.1.0", True),
        ("Torch>=2.6", True),
        ("torchvision==0.16.0", True),
        ("torchaudio<2.4", True),
        ("torch @ https://example.com/torch-2.1.0-py3-none-any.whl", True),
        ("torch\ntorch>=2\ntorch==2.5.1+cu124\ntorchvision==0.20.1\ntorchaudio~=2.5.0\ntorchmetrics==1.0", False),
        ("torch==2.1.0; sys_platform == 'darwin'", False),
    ],
)
def test_a_requirement_that_replaces_the_images_torch(found, line, warns):
    keys = {"instance": "ml.g5.xlarge", "pytorch_version": "2.5.1"}
    assert [each.severity for each in found("torch-replaced", line, **keys)] == ["warning"] * warns
    assert not found("torch-replaced", line, **keys, image="example.com/mine:1")


def test_a_large_bundle_names_its_largest_files(tmp_path):
    script = write(tmp_path / "own" / "train.py", "pass")
    for size, expected in [(bundle_contents.LARGE_BUNDLE_BYTES - 5_000_000, 0), (120_000_000, 1)]:
        with open(script.with_name("weights.bin"), "wb") as file:
            file.truncate(size)
        findings = list(bundle_contents.findings(draft(make_spec({"script": script}))))
        assert len(findings) == expected
    assert "files: weights.bin (120.0 MB)." in findings[0].message


def test_a_module_that_an_ignore_file_leaves_out_gets_a_warning(check):
    script, files = "from models.net import Net\n", {"models/net.py": "class Net: pass", ".gitignore": "models/"}
    (finding,) = check(script, files)
    assert (finding.severity, finding.check) == ("warning", "imports") and "models/net.py" in finding.message
    assert not check(script, {**files, ".smignore": "!models/"})
    assert not check(f"try:\n  {script}except ImportError:\n  pass", files)
