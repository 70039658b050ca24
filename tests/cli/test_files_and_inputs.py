"""Every command on awkward paths, and every call on the forms that inputs come in."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers.bundles import save_release
from tests.helpers.interruptions import unprivileged
from tracemark import ArtifactError, Converter, UsageError, debugging
from tracemark.converter.fx.arrays import to_tensor
from tracemark.precision import Budget, Policy
from tracemark.runtime import Model
from tracemark.support.arrays import read_arrays, write_arrays

X = np.arange(80, dtype=np.float32).reshape(2, 40) / 80
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
FOLDER = "mes modèles [1]"


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(40, 40)

    def forward(self, x):
        größe = self.layer(x).sin()
        return größe * 2


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A read-only folder of links, with the module and what it gives."""
    store, module = tmp_path_factory.mktemp("store"), Net().requires_grad_(False)
    exported = torch.export.export(module, (torch.from_numpy(X),))
    program = Converter().add_exported_program(exported).convert()
    torch.export.save(exported, store / "é 1.pt2")
    torch.save(module.state_dict(), store / "é 1.pt")
    program.save_asset(store / "é 1.tmk", debug="source")
    program.save_onnx(store / "é 1.onnx", external_data=True)
    program.save_bundle(store / "é 1")
    np.save(store / "é 1.npy", np.asfortranarray(X.astype(">f4")))
    np.savez_compressed(store / "é 1.npz", x=X.astype(">f4"))
    (folder := store / FOLDER).mkdir()
    for path in store.glob("é*"):
        (folder / path.name).symlink_to(path)
    places = [store, *store.rglob("*")]
    for path in places:
        path.chmod(0o555)
    yield folder / "é 1", module, module(torch.from_numpy(X)).numpy()
    for path in places:
        path.chmod(0o755)


READING_INPUTS = (
    "run {}.onnx -o ö.npz",
    "run {} --check-finite",
    "compare {}.pt2 {}.tmk",
    "profile {}.tmk --runs 1 --trace ö.json",
    "report {}.tmk -o ö.html",
    "convert {}.pt2 -o ö.tmk --precision int8 --min-cosine 0.9 --save-plan ö.json",
)
OTHERS = (
    "convert {}.pt2 -o ö.onnx --external-data --weights {}.pt --dump-ir ö",
    "convert {}.pt2 -o ö --to bundle --file labels={}.npy",
    "check {}.pt2",
    "inspect {}.onnx",
    "explain {} Sin_1",
    "diff {}.onnx {}.onnx",
    "verify {}",
    "strip {}.onnx -o ö.onnx",
    "checkpoint {}.pt -o ö.safetensors",
)
COMMANDS = [*(f"{one} --inputs {{}}.{kind}" for one in READING_INPUTS for kind in ("npy", "npz")), *OTHERS]


def words(command, stem, output="sortie là/ö"):
    return [word.replace("ö", output).replace("{}", str(stem)) for word in command.split()]


@pytest.mark.parametrize("command", COMMANDS)
def test_spaces_accents_links_and_either_kind_of_array_file(saved, tracemark, command):
    code, printed = tracemark(*words(command, saved[0]))
    assert code == 0, printed
    assert ("ö" in command) == any(Path().glob("sortie là/ö*")) and not list(Path().rglob(".*"))


def test_each_command_reads_from_a_read_only_folder_and_says_that_it_cannot_write_there(saved, tracemark):
    def work():
        for command in COMMANDS[1::2] + COMMANDS[len(READING_INPUTS) * 2 :: 2]:
            code, printed = tracemark(*words(command, saved[0], output=f"{saved[0].parent}/new"))
            assert (code, "cannot write" in printed) == ((1, True) if "ö" in command else (0, False)), printed

    unprivileged(work)


def test_a_locale_that_cannot_spell_the_names(saved, tmp_path):
    command = [sys.executable, "-m", "tracemark.cli", *words("explain {}.tmk Sin_1", saved[0])]
    done = subprocess.run(command, env=os.environ | ASCII_LOCALE, capture_output=True, text=True, check=False)
    assert (done.returncode, r"gr\xf6\xdfe = self.layer(x).sin()" in done.stdout) == (0, True), done.stderr


def test_a_locale_that_cannot_spell_the_names_inside_an_artifact(saved, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "tracemark.cli", *arguments]
        return subprocess.run(command, env=os.environ | ASCII_LOCALE, capture_output=True, text=True, check=False)

    assert run("run", f"{saved[0]}.onnx", "--inputs", f"{saved[0]}.npy").returncode == 0
    assert "this locale cannot spell" in run("verify", save_release(tmp_path)).stderr


def read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "tensor": torch.from_numpy(X),
    "tensor with a gradient": torch.from_numpy(X).requires_grad_(),
    "transposed tensor": torch.from_numpy(X.T.copy()).T,
    "list": X.tolist(),
    "strided": np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": X[::-1].copy()[::-1],
    "read-only": read_only(X.copy()),
    "unaligned": np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_call_takes_each_form_of_input(saved, form):
    (stem, module, wanted), given = saved, FORMS[form]
    asset = f"{stem}.tmk"
    np.testing.assert_allclose(Model.open(asset).run(given)["output"], wanted, atol=1e-5)
    for inputs in [(given,), {"x": given}, *([given] if form != "list" else [])]:
        np.testing.assert_allclose(debugging.check_finite(asset, inputs).outputs["output"], wanted, atol=1e-5)
    assert not debugging.compare(module, asset, (given,)).diverged
    policy = Policy("fp16", samples=[{"x": given}, (given,)], budget=Budget(min_cosine=0.9))
    assert Converter().add_pytorch_module(module, (torch.ones(2, 40),)).convert(precision=policy).precision_plan


def test_the_eager_side_takes_a_byte_swapped_array():
    assert torch.equal(to_tensor(X.astype(">f4")), torch.from_numpy(X))


def test_an_npy_file_is_written_for_one_array(tmp_path):
    write_arrays(tmp_path / "x.npy", {"x": X})
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), X)
    with pytest.raises(UsageError, match="holds one array, and there are 2"):
        write_arrays(tmp_path / "x.npy", {"x": X, "y": X})


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_a_damaged_file_of_arrays_is_read_or_refused(tmp_path, suffix):
    write_arrays(path := tmp_path / f"x{suffix}", {"x": X[0, :2]})
    whole, refused = path.read_bytes(), 0
    huge = whole.replace(b"(2,), }" + b" " * 14, b"(999999999999999,), }")
    for index in range(0, len(whole), 5):
        for content in (whole[:index], whole[:index] + bytes([whole[index] ^ 0x55]) + whole[index + 1 :]):
            path.write_bytes(content if index else huge)
            try:
                read_arrays(path)
            except ArtifactError as error:
                refused += path.name in str(error)
    assert refused > len(whole) / 5
