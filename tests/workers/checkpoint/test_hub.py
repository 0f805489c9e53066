import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from tandem.cluster.fleet.model_files import ModelFiles
from tandem.cluster.settings import Settings
from tandem.workers.checkpoint import hub as hub_module
from tandem.workers.checkpoint.fingerprint import fingerprint
from tandem.workers.checkpoint.hub import locate
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.errors import StartupError
from tests.workers.checkpoint.fake_hub import REPOSITORY, FakeHub, files_in
from tests.workers.checkpoint.gguf import files
from tests.workers.models import zoo
from tests.workers.models.eagle.heads import write_head


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hub_module, "HEADER_CHUNK", 4096)
        yield hub
        hub.shutdown()


@pytest.fixture
def ggufs(contents, tiny_gguf, tmp_path):
    """A repository's files as its makers lay them out."""
    (parts := tmp_path / "parts").mkdir()
    files.write(parts / "tiny-Q8_0.gguf", *contents, split_max_tensors=12)
    whole = tiny_gguf.read_bytes()
    names = ("tiny.Q4_K_M.gguf", "tiny.Q4_K_S.gguf", "tiny-f16.gguf", "tiny-bf16.gguf", "tiny-UD-Q2_K_XL.gguf")
    split = {f"Q8_0/{name}": content for name, content in files_in(parts).items()}
    return dict.fromkeys(names, whole) | split | {"mmproj-f16.gguf": b"GGUF"}


def download(model, draft="none"):
    ModelFiles().fetch(Settings(model=model, draft=draft))


@pytest.mark.parametrize(
    ("suffix", "wanted"),
    [
        ("/tiny.Q4_K_S.gguf", ["tiny.Q4_K_S.gguf"]),
        (":q4_k_m", ["tiny.Q4_K_M.gguf"]),
        (":F16", ["tiny-f16.gguf"]),
        (":Q2_K_XL", ["tiny-UD-Q2_K_XL.gguf"]),
        (":Q8_0", ["Q8_0/tiny-Q8_0-00001-of-00002.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_only_the_named_gguf_is_downloaded_and_a_restart_needs_no_hub(hub, ggufs, tiny_gguf, suffix, wanted):
    hub.push(ggufs)
    expected = files.logits(tiny_gguf)
    assert zoo.same_bits(files.logits(REPOSITORY + suffix), expected)
    assert sorted(set(hub.downloads())) == sorted([".gitattributes", *wanted])
    hub.requests.clear()
    download(REPOSITORY + suffix)
    assert zoo.same_bits(files.logits(REPOSITORY + suffix), expected)
    assert not hub.requests


def test_a_gateway_downloads_only_the_header_of_a_gguf(hub, ggufs, tmp_path):
    hub.push(ggufs)
    assert ModelInfo.load(f"{REPOSITORY}:Q8_0").tokenizer.chat_template
    assert sum(path.stat().st_size for path in tmp_path.glob("[ac]*/**/*.gguf")) < 2**15
    hub.requests.clear()
    assert ModelInfo.load(f"{REPOSITORY}:Q8_0").max_context == 1024
    assert not hub.requests


@pytest.mark.parametrize(
    ("suffix", "cause"),
    [
        ("", "holds GGUF files: name one, or add ':' and one of 'BF16', 'F16', 'Q4_K_M'"),
        (":Q4_K", "no GGUF file of that type; it has 'BF16', 'F16', 'Q4_K_M', 'Q4_K_S', 'Q8_0', 'UD-Q2_K_XL'$"),
        ("/other.gguf", "has no file 'other.gguf'"),
        ("2:Q8_0", "the hub did not provide it"),
    ],
)
def test_a_name_that_picks_no_file_is_told_what_there_is(hub, ggufs, suffix, cause):
    hub.push(ggufs | {"config.json": b'{"model_type": "llama"}'})
    with pytest.raises(StartupError, match=cause):
        download(REPOSITORY + suffix)


def test_a_folder_of_ggufs_takes_a_type_too(tiny_gguf):
    assert locate(f"{tiny_gguf.parent}:f32").path == tiny_gguf
    with pytest.raises(StartupError, match=r"holds GGUF files.*'F32'"):
        locate(str(tiny_gguf.parent))


@pytest.mark.parametrize("load", [download, files.logits])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "bloom"}, r"\(bloom\) is not supported"),
        (zoo.rope("dynamic", factor=2.0), "rotary scaling 'dynamic'"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, tiny_model, load, changes, cause):
    stored = files_in(Path(tiny_model))
    hub.push(stored | {"config.json": json.dumps(json.loads(stored["config.json"]) | changes).encode()})
    with pytest.raises(StartupError, match=cause):
        load(REPOSITORY)
    assert "config.json" in hub.downloads() and "model.safetensors" not in hub.downloads()


def test_an_unsupported_gguf_is_refused_from_its_header(hub, contents, tmp_path):
    path = files.write(tmp_path / "m.gguf", contents[0] | {"general.architecture": "rwkv7"}, contents[1])
    hub.push({"m.gguf": path.read_bytes()})
    with pytest.raises(StartupError, match="architecture is 'rwkv7'"):
        download(f"{REPOSITORY}/m.gguf")
    assert not list(tmp_path.glob("cache/**/*.gguf"))


@pytest.mark.parametrize("more", [{}, {"config.json": b'{"model_type": "llama"}', "tokenizer.json": b"{}"}])
def test_a_lora_adapter_is_refused_as_one(hub, tmp_path, more):
    adapter = {"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": b""} | more
    hub.push(adapter)
    for name, content in adapter.items():
        (tmp_path / name).write_bytes(content)
    for name in (REPOSITORY, str(tmp_path)):
        with pytest.raises(StartupError, match="is a LoRA adapter, not a whole model"):
            download(name)


def test_a_node_that_comes_after_main_has_moved_loads_the_deployments_commit(hub, tiny_model, tiny_draft, tmp_path):
    first = hub.push(files_in(Path(tiny_model)))
    _, commit = ModelFiles().fetch(Settings(model=REPOSITORY, address="auto"))
    hub.push(files_in(Path(tiny_draft)))
    shutil.rmtree(tmp_path / "cache")
    assert commit == first
    assert zoo.same_bits(files.logits(REPOSITORY, revision=commit), files.logits(tiny_model))
    assert zoo.same_bits(files.logits(REPOSITORY), files.logits(tiny_draft))


def test_a_mirror_that_is_behind_its_upstream_gives_the_commit_that_it_holds(hub, tiny_model):
    held, hub.upstream = hub.push(files_in(Path(tiny_model))), "f" * 40
    assert locate(REPOSITORY).commit == held
    hub.requests.clear()
    assert locate(REPOSITORY).commit == held and not hub.requests


def test_a_revision_is_never_ignored(hub, tiny_model):
    hub.push(files_in(Path(tiny_model)))
    with pytest.raises(StartupError, match="has no revision"):
        locate(tiny_model, "main")
    with pytest.raises(StartupError, match="the hub did not provide it"):
        locate(REPOSITORY, "nonesuch")


def test_a_fingerprint_follows_the_weights_and_not_their_place(tiny_model, tiny_draft, tiny_gguf, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    assert fingerprint(str(copy)) == fingerprint(tiny_model)
    (copy / "chat_template.jinja").write_text("{{ messages }}")
    assert (with_template := fingerprint(str(copy))) != fingerprint(tiny_model)
    content = bytearray((copy / "model.safetensors").read_bytes())
    content[-777] ^= 1
    (copy / "model.safetensors").write_bytes(content)
    found = {fingerprint(str(each)) for each in (copy, tiny_model, tiny_draft, tiny_gguf)}
    assert len(found - {"", with_template}) == 4
    (copy / "model.safetensors").unlink()
    assert fingerprint(str(copy)) == fingerprint(REPOSITORY) == ""


def test_a_draft_head_has_no_tokenizer_and_still_needs_no_hub_once_it_is_here(hub, tiny_model, tmp_path):
    hub.push(files_in(Path(write_head(tmp_path / "head", tiny_model))) | {"eagle3.py": b"raise SystemExit"})
    download(tiny_model, REPOSITORY)
    assert sorted(hub.downloads()) == ["config.json", "model.safetensors"]
    hub.requests.clear()
    assert locate(REPOSITORY).has_weights
    assert hub.requests == []


def test_a_head_for_another_target_is_refused_before_its_weights_are_downloaded(hub, tiny_model, tmp_path):
    hub.push(files_in(Path(write_head(tmp_path / "head", tiny_model, layer={"hidden_size": 48}))))
    with pytest.raises(StartupError, match="head for another target"):
        download(tiny_model, REPOSITORY)
    assert hub.downloads() == ["config.json"]
