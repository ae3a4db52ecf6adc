"""A failure at each file operation in turn, of a bare replacement and of everything that saves through one."""

import contextlib
import errno
import functools
import itertools
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

import keenvl
from keenvl import saving
from keenvl.cli.bundle import bundle
from keenvl.saving import replacing
from tests.support.tiny import turn

OPERATIONS = {"open", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.utime"}
OLD = {"config.json": "old", "a.shard": "old", "stale.shard": "old", "templates/one": "old"}
NEW = {"config.json": "new", "a.shard": "new", "b.shard": "new", "templates/one": "new", "templates/two": "new"}
NEW |= {"more/three": "new"}
MINE = {"notes.txt": "mine", "templates/mine": "mine", "logs/run": "mine"}

_listeners = []


@functools.cache
def _install_hook():
    """It cannot be removed again."""

    def hook(event, arguments):
        if _listeners and event in OPERATIONS:
            listener = _listeners.pop()  # so that it does not hear itself
            try:
                listener(event, arguments)
            finally:
                _listeners.append(listener)

    sys.addaudithook(hook)


@contextlib.contextmanager
def before_each_operation(action):
    def listener(event, arguments):
        if event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
            action()

    _install_hook()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.clear()


def failing_at(step, fail):
    steps = itertools.count()
    return before_each_operation(lambda: next(steps) == step and fail())


def disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


def interrupt():
    raise KeyboardInterrupt


def visible(folder):
    """What a reader finds."""
    files = (Path(root, name) for root, _, names in os.walk(folder, followlinks=True) for name in names)
    named = {file.relative_to(folder).as_posix(): file for file in files if file.exists()}
    return {name: file.read_bytes() for name, file in named.items() if not name.startswith(".")}


def assert_tidy(folder):
    assert not [entry for entry in folder.rglob("*") if entry.is_symlink() or entry.name.startswith(".")]


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def encoded(files):
    return {name: text.encode() for name, text in files.items()}


def save(folder, files=NEW):
    with replacing(folder) as change:
        fill(change.staging, files)
        change.supersede(lambda name: name.endswith(".shard"))


def states_left_by_kills(write, folder):
    """A kill runs no more code, so it leaves the folder as it is before some operation. Returns a copy of each."""
    copies, numbers = [], itertools.count()

    def copy():
        if folder.exists():
            copies.append(shutil.copytree(folder, f"{folder}-{next(numbers)}", symlinks=True, copy_function=os.link))

    with before_each_operation(copy):
        write(folder)
    return list(map(Path, copies))


@pytest.fixture(params=["links", "no symbolic links", "no hard links"])
def has_links(request, monkeypatch):
    def unsupported(*args, **kwargs):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param != "links":
        monkeypatch.setattr(Path, "symlink_to" if "symbolic" in request.param else "hardlink_to", unsupported)
    return request.param == "links"


@pytest.mark.parametrize("fail", [disk_full, interrupt])
def test_an_error_at_any_operation_leaves_the_old_files_or_the_new(tmp_path, has_links, fail):
    outcomes = []
    for step in itertools.count():
        folder, failure = fill(tmp_path / str(step), OLD | MINE), mock.Mock(side_effect=fail)
        with contextlib.suppress(OSError, KeyboardInterrupt), failing_at(step, failure):
            save(folder)
        outcomes.append([encoded(OLD | MINE), encoded(NEW | MINE)].index(visible(folder)))
        assert not (folder / saving.WORK).exists()
        save(folder)
        assert visible(folder) == encoded(NEW | MINE)
        assert_tidy(folder)
        if not failure.called:
            break
    assert outcomes.count(0) > 10 < outcomes.count(1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_operation_leaves_the_old_files_or_the_new(tmp_path):
    for step in itertools.count():
        folder = fill(tmp_path / str(step), OLD | MINE)
        if not (child := os.fork()):
            try:
                with failing_at(step, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                    save(folder)
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        moved = folder.rename(tmp_path / f"moved-{step}")
        assert visible(moved) in (encoded(OLD | MINE), encoded(NEW | MINE))
        save(moved)
        assert visible(moved) == encoded(NEW | MINE)
        assert_tidy(moved)
        if status == 0:
            break
    assert step > 30


def test_a_second_kill_while_clearing_up_loses_nothing(tmp_path, has_links):
    whole = encoded(OLD | MINE), encoded(NEW | MINE)
    for killed in states_left_by_kills(save, fill(tmp_path / "folder", OLD | MINE)):
        found = visible(killed)
        assert found in whole or (not has_links and "config.json" not in found)
        for again in states_left_by_kills(saving.tidy, killed)[::2]:
            assert not has_links or visible(again) == found
            saving.tidy(again)
            assert visible(again) == visible(killed)
        assert visible(killed) in whole


def test_a_file_written_after_a_kill_is_kept(tmp_path):
    for killed in states_left_by_kills(save, fill(tmp_path / "folder", OLD)):
        (killed / "config.json").unlink()
        fill(killed, {"config.json": "edited"})
        saving.tidy(killed)
        assert (killed / "config.json").read_text() == "edited"


def test_a_link_is_replaced_and_what_it_points_to_is_not(tmp_path):
    fill(tmp_path / "blobs", OLD)
    folder = fill(tmp_path / "snapshot", MINE)
    for name in OLD:
        (folder / name).symlink_to(os.path.relpath(tmp_path / "blobs" / name, (folder / name).parent))
    for killed in states_left_by_kills(save, folder):
        assert (found := visible(killed)) in (encoded(OLD | MINE), encoded(NEW | MINE))
        saving.tidy(killed)
        assert visible(killed) == found
    assert (visible(folder), visible(tmp_path / "blobs")) == (encoded(NEW | MINE), encoded(OLD))


@pytest.mark.parametrize("in_the_way", ["b.shard/mine", "more"])
def test_a_file_and_a_folder_do_not_replace_each_other(tmp_path, has_links, in_the_way):
    fill(tmp_path, OLD | {in_the_way: "mine"})
    with pytest.raises((IsADirectoryError, FileExistsError), match=in_the_way.partition("/")[0]):
        save(tmp_path)
    assert visible(tmp_path) == encoded(OLD | {in_the_way: "mine"})


def test_savers_take_turns(tmp_path):
    versions = [dict.fromkeys(NEW, str(number)) for number in range(24)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(functools.partial(save, tmp_path), versions))
    assert visible(tmp_path) in map(encoded, versions)
    assert_tidy(tmp_path)


def check_every_kill(write, folder, load, retries=3):
    """Each state has the files of before or of after. The two around the change are loaded, and a few are retried."""
    fill(folder, MINE if folder.exists() else {})
    before = visible(folder)
    states = states_left_by_kills(write, folder)
    after = visible(folder)
    assert before != after
    assert after.items() >= (before.items() & encoded(MINE).items())
    is_new = [[before, after].index(visible(state)) for state in states]
    first = is_new.index(1)
    assert all(is_new[first:])
    loaded = [load(state) for state in states[first - 1 : first + 1]]
    for state in {*states[first - 1 : first + 1], *states[1 :: len(states) // retries]}:
        write(state)
        assert visible(state) == after
        assert_tidy(state)
    return loaded


@pytest.mark.parametrize(("old_shards", "new_shards"), [("5GB", "900KB"), ("900KB", "5GB")])
def test_a_killed_model_save_loads_in_transformers_as_the_old_or_the_new(tiny, tmp_path, old_shards, new_shards):
    tiny.model.save_pretrained(tmp_path / "out", max_shard_size=old_shards)
    changed = tiny.load()
    changed.resize_token_embeddings(520, mean_resizing=False)  # so the config must change with the weights

    def load(folder):
        model = type(tiny.stock).from_pretrained(folder, config=type(tiny.model.config).from_pretrained(folder))
        return model.lm_head.weight.clone()

    write = functools.partial(changed.save_pretrained, max_shard_size=new_shards)
    heads = check_every_kill(write, tmp_path / "out", load)
    torch.testing.assert_close(heads, [tiny.model.lm_head.weight, changed.lm_head.weight], atol=0, rtol=0)


def test_a_killed_processor_save_loads_as_the_old_or_the_new(tiny, tmp_path):
    changed = keenvl.AutoProcessor.from_pretrained(tiny.folder)
    changed.tokenizer.add_tokens(["<box>"])
    changed.chat_template = changed.tokenizer.chat_template = {"default": "{{ 1 }}", "terse": "{{ 2 }}"}
    folder = shutil.copytree(tiny.folder, tmp_path / "out", ignore=shutil.ignore_patterns("*.safetensors"))
    loaded = check_every_kill(changed.save_pretrained, folder, keenvl.AutoProcessor.from_pretrained)
    for found, expected in zip(loaded, (tiny.processor, changed), strict=True):
        assert len(found.tokenizer) == len(expected.tokenizer)
        assert found.apply_chat_template([turn("Hi")]) == expected.apply_chat_template([turn("Hi")])


@pytest.mark.parametrize("by_peft", [False, True])
def test_a_killed_adapter_save_loads_as_the_old_or_the_new(ernie, tmp_path, by_peft):
    def adapted(rank):
        if by_peft:
            return get_peft_model(ernie.load(), LoraConfig(r=rank))
        (model := ernie.load()).add_adapter(LoraConfig(r=rank))
        return model

    old, new = adapted(2), adapted(3)
    old.save_pretrained(tmp_path / "out")

    def rank(folder):
        (model := ernie.load()).load_adapter(str(folder))
        return model.peft_config["default"].r

    assert check_every_kill(new.save_pretrained, tmp_path / "out", rank) == [2, 3]


@pytest.mark.parametrize("by_command", [True, False])
def test_a_killed_bundle_is_whole_or_absent_and_can_be_retried(tiny_of, tmp_path, monkeypatch, by_command):
    # Each of the hundred real files would add five states.
    code = {f"{keenvl.bundling.ENTRY}.py": "# entry", "keenvl__other.py": "# other"}
    monkeypatch.setattr(keenvl.bundling, "_code_files", lambda: code)
    tiny, folder = tiny_of("smolvlm"), tmp_path / "out"
    if by_command:
        source = fill(shutil.copytree(tiny.folder, tmp_path / "source"), {"additional_chat_templates/a.jinja": "a"})
        write = functools.partial(bundle, str(source))
    else:
        fill(shutil.copytree(tiny.folder, folder), {"keenvl__stale.py": ""})
        write = functools.partial(tiny.model.save_pretrained, bundle_code=True)
    assert check_every_kill(write, folder, keenvl.bundling.has_code, retries=12) == [False, True]
    assert {file.name for file in folder.glob("*.py")} == code.keys()


def test_a_full_disk_in_a_library_s_own_writer_changes_nothing(tiny, tmp_path):
    """tokenizers and safetensors write from Rust, where no audit hook hears them."""
    resource = pytest.importorskip("resource")
    folder = shutil.copytree(tiny.folder, tmp_path / "out")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for part in (tiny.model, tiny.processor):
        with pytest.raises(Exception, match="too large"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
            try:
                part.save_pretrained(folder)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert visible(folder) == visible(tiny.folder)
        assert_tidy(folder)


def test_only_what_was_written_is_pushed(ernie, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "HfApi", hub := mock.Mock())
    for part in (ernie.model, ernie.processor):
        folder = fill(tmp_path / type(part).__name__, MINE)
        part.save_pretrained(folder, push_to_hub=True, repo_id="owner/model", private=True, commit_message="Save")
        hub().create_repo.assert_called_with("owner/model", private=True, exist_ok=True)
        pushed = hub().upload_folder.call_args.kwargs
        assert (pushed["folder_path"], pushed["commit_message"]) == (folder, "Save")
        assert set(pushed["allow_patterns"]) == visible(folder).keys() - MINE.keys()
