"""What an app's sandbox is given, and what it is not."""

import pytest

from flopsmith.formats.app import built_in_apps, read_app
from flopsmith.protocol.errors import UsageError

FUNCTIONS = "def build(): ...\ndef step(model): ...\n"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_it_is_shown_its_weights_and_data_and_no_secrets(home):
    shown = [
        "work/ckpt",
        "work/data/input.txt",
        "weights/big.pt",
        ".cache/huggingface/hub/models--a",
    ]
    kept = [".cache/huggingface/token", ".cache/huggingface/hub/datasets--b/x", ".aws/keys.json"]
    kept += ["work/.env", "work/data/private.csv", "work/notes.txt"]
    kept += [".docker/config.json", "taxes.csv"]
    write(home, dict.fromkeys([*kept, *shown[1:3], "work/ckpt/config.json", f"{shown[3]}/x"], ""))
    strings = [
        "ckpt",
        "data",
        "input.txt",
        "~/weights/big.pt",
        ".env",
        "~/.aws/keys.json",
        "~",
        "..",
    ]
    strings += ["~/.docker", "~/.docker/config.json", "../taxes.csv", str(home / "taxes.csv")]
    write(home, {"work/app.py": f"import helper\n{FUNCTIONS}", "work/helper.py": repr(strings)})
    app = read_app("app.py")
    assert sorted(app.files) == ["project/app.py", "project/helper.py"]
    assert sorted(app.readable) == sorted(str(home / name) for name in shown)
    assert app.links["ckpt"] == app.links["project/ckpt"] == str(home / "work/ckpt")
    assert app.links["weights/big.pt"] == str(home / "weights/big.pt")


def test_a_path_that_the_user_shows_is_found_from_the_app(home, monkeypatch):
    write(home, {"data/text.csv": "", "work/app.py": f"'../data/text.csv'\n{FUNCTIONS}"})
    assert read_app("app.py").links == {}
    monkeypatch.setenv("FLOPSMITH_SANDBOX_PATHS", str(home / "data"))
    assert read_app("app.py").links["../data/text.csv"] == str(home / "data/text.csv")


def test_it_gets_the_variables_that_it_names_and_no_key(home, monkeypatch):
    passed = {"BATCH": "8", "MAX_TOKENS": "20", "MODEL": str(home / "llama")}
    kept = {"HF_TOKEN": "short", "DB_PASSWORD": "1234", "ENDPOINT": "sk-0123456789abcdef"}
    for name, value in (passed | kept | {"UNNAMED": "1"}).items():
        monkeypatch.setenv(name, value)
    write(home, {"llama/model.safetensors": "", "work/app.py": f"{[*passed, *kept]}\n{FUNCTIONS}"})
    app = read_app("app.py")
    assert (app.variables, app.readable) == (passed, (str(home / "llama"),))


def test_a_script_may_have_the_name_of_a_standard_module(home):
    write(home, {"work/profile.py": FUNCTIONS})
    assert read_app("profile.py").entry == "project/profile_app.py"


def test_a_built_in_app_is_found_by_its_name(home):
    assert [read_app(name).name for name in built_in_apps()] == built_in_apps() != []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "There is no app app.py.*llama_decode"),
        ("def build(): ...\n", r"no function step\(\)"),
        (f"{FUNCTIONS}def (\n", "line 3, is not Python"),
    ],
)
def test_a_bad_file_is_refused_unrun(home, text, cause):
    write(home, {"work/app.py": text} if text else {})
    with pytest.raises(UsageError, match=cause):
        read_app("app.py")
