"""What `whynan scan` makes of the tensors it reads, and `whynan diff` of two weight files."""

import contextlib
import os
import pty
import re
import subprocess
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from harness import WHYNAN, command, reporting
from safetensors.torch import save_file
from torch import nn

INF, NAN = float("inf"), float("nan")
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def saved(tensors, name="model.safetensors"):
    Path(name).parent.mkdir(exist_ok=True)
    save_file(tensors, name) if name.endswith(".safetensors") else torch.save(tensors, name)
    return name


def scan(tensors, *words, name="model.safetensors"):
    return reporting("scan", saved(tensors, name), *words)


def diff(a, b, *words):
    return reporting("diff", saved(a, "a.safetensors"), saved(b, "b.pt"), *words)


def weight(*shape):
    return torch.randn(*shape or (32, 16)) * 0.02


def planted(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def causal_mask(fill, size=16, dtype=torch.float32):
    return torch.full((size, size), fill, dtype=dtype).triu(1)


def rows(outcome):
    return {row["name"]: row for row in outcome.report["tensors"]}


def causes(outcome):
    return {finding["name"]: finding["cause"] for finding in outcome.report["findings"]}


def indices(outcome):
    return {finding["name"]: finding["birth"]["index"] for finding in outcome.report["findings"]}


def write_gguf(name, values, kind):
    writer = gguf.GGUFWriter(name, "test")
    writer.add_tensor("q.weight", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return name


def test_statistics_and_first_bad_index_agree_with_numpy():
    random = np.random.default_rng(0)
    tensors = {}
    for case in range(300):
        dtype = FLOATS[case % len(FLOATS)]
        values = np.asarray(random.normal(size=random.integers(2, 24, random.integers(1, 4))))
        kinds = [NAN] if dtype == torch.float8_e4m3fn else [NAN, INF, -INF]
        bad = random.integers(0, min(values.size - 1, 3) + 1)
        values.flat[random.choice(values.size, bad, replace=False)] = random.choice(kinds, bad)
        tensors[f"layer{case}.weight"] = torch.from_numpy(values).to(dtype)
    outcome = scan(tensors)

    expected = {}
    for key, row in rows(outcome).items():
        values = tensors.pop(key).double().numpy()
        finite = values[np.isfinite(values)]
        if finite.size < values.size:
            expected[key] = np.argwhere(~np.isfinite(values))[0].tolist()
        health = row["health"]
        assert (row["shape"], health["nan"]) == (list(values.shape), np.isnan(values).sum())
        assert (health["min"], health["max"]) == (finite.min(), finite.max())
        assert [health["mean"], health["variance"]] == pytest.approx([finite.mean(), finite.var()])
    assert not tensors
    assert indices(outcome) == expected
    assert (outcome.status, outcome.report["verdict"]) == (1, "fault")


def test_tensor_of_many_pieces_is_located_and_compared_whole():
    good = weight(1, 4096).repeat(2200, 1)
    bad = planted(good, (2100, 7), NAN)
    outcome = scan({"w": bad})
    assert indices(outcome) == {"w": [2100, 7]}
    assert rows(outcome)["w"]["health"]["count"] == good.numel()
    assert indices(reporting("diff", "model.safetensors", saved({"w": good.half()}, "b.pt"))) == {
        "w": [2100, 7]
    }


def test_index_in_a_transposed_tensor_is_the_one_that_the_user_sees():
    assert indices(scan({"w": planted(weight(), (3, 9), INF).T}, name="model.pt")) == {"w": [9, 3]}


def test_table_has_the_problems_first_and_the_verdict_last():
    outcome = scan(
        {"a.weight": weight(), "b.weight": torch.zeros(4, 4), "c.weight": planted(weight(), (2, 5), NAN)}
    )
    lines = outcome.stdout.splitlines()
    assert re.match(
        r" +FAULT +N-+\++ +c.weight +float32 +32.16 .* 1 NaN, first at \[2, 5\]$",
        lines[1],
    )
    assert re.match(r" +WARN +0{12} +b.weight .* all zero$", lines[2])
    assert re.match(r" +-{6}\+{6} +a.weight", lines[3])
    assert "whynan: FAULT  c.weight holds NaN" in lines[4:]
    assert "b.weight is all zero (warning)" in outcome.stdout
    assert list(rows(outcome)) == ["c.weight", "b.weight", "a.weight"]
    assert not outcome.stderr and "\x1b" not in outcome.stdout


def test_layers_are_listed_by_number():
    keys = [f"h.{layer}.weight" for layer in range(12)]
    assert list(rows(scan({key: weight() for key in keys}))) == keys


def test_stray_infinities_are_faults():
    tensors = {
        "one.weight": planted(weight(), (1, 2), -INF),
        "one.bias": planted(weight(16), 3, -INF),
        "zeroed.weight": planted(torch.zeros(32, 16), (1, 2), -INF),
        "all.weight": torch.full((4, 4), -INF),
        "state.exp_avg_sq": planted(weight().square(), (1, 2), INF),
        "state.max_exp_avg_sq": planted(weight().square(), (1, 2), INF),
        "bn.running_var": planted(torch.ones(16), 3, INF),
        "loss": torch.tensor(INF),
        "clip.logit_scale": torch.tensor(INF),
        "nan.mask": planted(causal_mask(-INF), (9, 2), NAN),
        "positive.mask": planted(causal_mask(-INF), (9, 2), INF),
    }
    outcome = scan(tensors)
    assert causes(outcome) == dict.fromkeys(tensors, "non-finite-in-checkpoint")
    assert indices(outcome)["nan.mask"] == indices(outcome)["positive.mask"] == [9, 2]


def test_zero_weights_and_outliers_are_warnings():
    flipped = weight(64, 64)
    flipped.view(torch.int32)[40, 3] ^= 1 << 30
    outcome = scan(
        {
            "dead.weight": torch.zeros(8, 8),
            "zeros": torch.zeros(8, 8),
            "flipped.weight": flipped,
            "large.weight": planted(weight(512, 512), (300, 1), -1e3).half(),
            "small.bias": planted(weight(16), 5, 1e6),
            "diverged.weight": weight() * 1e30,
        }
    )
    assert causes(outcome) == {
        **dict.fromkeys(["dead.weight", "zeros"], "all-zero-weight"),
        **dict.fromkeys(
            ["flipped.weight", "large.weight", "small.bias", "diverged.weight"], "extreme-outlier"
        ),
    }
    assert [indices(outcome)[key] for key in ("flipped.weight", "large.weight")] == [[40, 3], [300, 1]]
    assert (outcome.status, outcome.report["verdict"]) == (0, "warning")


def test_the_word_mask_excuses_only_the_values_of_one():
    tensors = {"padding_mask": planted(weight(64), 5, -1e9), "mask_head.bias": planted(weight(64), 5, 3e7)}
    assert causes(scan(tensors)) == {"mask_head.bias": "extreme-outlier"}


def test_what_real_checkpoints_hold_is_quiet():
    model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    (model(torch.arange(8)) * 0).sum().backward()  # leaves the moments at zero
    optimizer.step()
    buffers = {
        "attn.bias": causal_mask(-INF),
        "attn.causal": causal_mask(torch.finfo(torch.float32).min),
        "attn.half": causal_mask(torch.finfo(torch.float16).min, dtype=torch.float16),
        "attn.large": causal_mask(-1e9, size=512),
        "attn.tiny": causal_mask(-INF, size=2),
        "attn.alibi": causal_mask(-INF) - torch.arange(16.0),
        "attn.masked_bias": torch.tensor(-1e4),
        "fc.bias": torch.zeros(16),
        "norm.weight": torch.zeros(16),
        "q.lora_B.default.weight": torch.zeros(16, 4),
        "cls_token": torch.zeros(1, 1, 16),
        "observer.min_val": torch.tensor(INF),
        "observer.max_val": torch.tensor(-INF),
        "position_ids": torch.arange(512),
        "counts": planted(torch.ones(64, dtype=torch.int64), 0, 10**12),
        "inv_freq": 1e6 ** -torch.linspace(0, 1, 64),
        "periods": 1e9 ** torch.linspace(0, 1, 64),
        "heavy.weight": torch.distributions.StudentT(3.0).sample((256, 256)),
        "empty": torch.zeros(0, 4),
    }
    checkpoint = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "buffers": buffers,
        "best_loss": torch.tensor(INF),
        "rng": torch.get_rng_state(),
    }
    outcome = scan(checkpoint, name="checkpoint.pt")
    assert (outcome.status, outcome.report["verdict"], causes(outcome)) == (0, "healthy", {})
    assert any("exp_avg_sq" in key for key in rows(outcome))
    assert any(source["name"].endswith("attn.bias") for source in outcome.report["ignored"])


@pytest.mark.parametrize("target", ["float16", "bfloat16", "float8_e4m3fn"])
def test_cast_counts_agree_with_a_real_cast(target):
    dtype = getattr(ml_dtypes, target, np.float16)
    limits = ml_dtypes.finfo(dtype)
    top, least = float(limits.max), float(limits.smallest_subnormal)
    ties = np.float32([top + 2 ** np.floor(np.log2(top)) * float(limits.eps) / 2, least / 2])
    random = np.random.default_rng(0)
    arrays = {
        "ties": np.concatenate([ties, -ties, np.nextafter(ties, 0), np.nextafter(ties, INF)]),
        "bits": random.integers(0, 0x7F800000, 4096, dtype=np.uint32).view(np.float32),
        "fits": np.float32([0, top, -top, least]),
        "tiny": np.full(64, least / 4, np.float32),
    }
    np.savez("model.npz", steps=np.int64([10**9]), **arrays)
    outcome = reporting("scan", "model.npz", "--as", target)

    fits = {fit["name"]: fit for fit in outcome.report["precision"]["fits"]}
    assert fits.keys() == arrays.keys()
    for key, values in arrays.items():
        with np.errstate(over="ignore"):
            cast = values.astype(dtype).astype(np.float32)
        assert fits[key]["overflowing"] == (~np.isfinite(cast)).sum(), key
        assert fits[key]["flushed"] == ((cast == 0) & (values != 0)).sum(), key
    assert fits["fits"]["headroom"] == 1
    assert (causes(outcome)["ties"], causes(outcome)["tiny"]) == ("would-overflow", "would-flush-to-zero")
    assert "fits" not in outcome.report["precision"]["keep"]
    assert f"as {target}" in outcome.stdout and outcome.status == 0


def test_unreadable_file_gives_status_2_and_the_rest_is_scanned():
    Path("cut.safetensors").write_bytes(Path(saved({"w": weight()})).read_bytes()[:-9])
    outcome = scan({"w": planted(weight(), (0, 1), NAN)}, "cut.safetensors")
    assert (outcome.status, outcome.report["verdict"], indices(outcome)) == (2, "fault", {"w": [0, 1]})
    assert "cut.safetensors" in outcome.stderr
    assert scan({"w": weight()}, "cut.safetensors").report["verdict"] == "unchecked"


def test_damage_met_while_reading_spares_the_other_tensors():
    arrays = {f"w{i}": weight().numpy() for i in range(32)}
    np.savez_compressed("model.npz", **arrays)
    content = bytearray(Path("model.npz").read_bytes())
    content[content.index(b"w7.npy") + 1500] ^= 1
    Path("model.npz").write_bytes(content)
    outcome = reporting("scan", "model.npz")
    assert outcome.status == 2 and "model.npz" in outcome.stderr and "w7" in outcome.stderr
    assert rows(outcome).keys() == arrays.keys() - {"w7"}


def test_nothing_to_scan_is_not_healthy():
    Path("empty").mkdir()
    outcome = reporting("scan", "empty")
    assert (outcome.status, outcome.report["verdict"]) == (2, "unchecked")


def test_keys_stay_text():
    key = "\x1b[2Jw\n"
    outcome = scan({key: planted(weight() * 1e7, (0, 0), NAN)}, "--as", "float16")
    assert "\x1b" not in outcome.stdout and r"\x1b[2Jw\x0a" in outcome.stdout
    assert list(rows(outcome)) == [key]


def test_terminal_gets_a_progress_bar_and_colour():
    ours, theirs = pty.openpty()
    words = [WHYNAN, "scan", saved({"w": weight()})]
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    with subprocess.Popen(words, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert re.match(rb"(\rscanning \[#+ *\] +\d+%[^\r]*)+\r +\r.*\x1b\[", shown), shown


def test_help_has_an_example_and_a_wrong_type_is_refused():
    assert "whynan scan " in command("scan", "--help").stdout
    assert scan({"w": weight()}, "--as", "int8").status == 2


def test_diff_errors_agree_with_numpy():
    a = {f"w{i}": weight(3 + i, 200).to(FLOATS[i % 4]) for i in range(16)}
    b = {key: (x + weight(*x.shape) / 8).to(FLOATS[i // 4]) for i, (key, x) in enumerate(a.items())}
    outcome = diff(a, b)
    assert causes(outcome) == dict.fromkeys(a, "values-differ") and outcome.status == 1
    for key, row in rows(outcome).items():
        x, y = a[key].double().numpy(), b[key].double().numpy()
        error = abs(x - y)
        found = row["difference"]
        assert found["absolute"] == error.max() == error[tuple(found["absolute_index"])]
        assert found["relative"] == pytest.approx(np.max(error / np.maximum(abs(x), abs(y))))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_diff_bears_a_cast_and_no_more(dtype):
    a = {"same": weight(300, 300), "changed": planted(weight(), (3, 4), 1.0)}
    b = {**a, "changed": planted(a["changed"], (3, 4), 1 + 32 * max(torch.finfo(dtype).eps, 2**-23))}
    assert indices(diff(a, {key: x.to(dtype) for key, x in b.items()})) == {"changed": [3, 4]}


def test_diff_is_quiet_on_equal_files():
    a = {"w": weight(), "mask": causal_mask(-INF), "steps": torch.tensor(3), "empty": torch.zeros(0)}
    outcome = diff(a, a)
    assert (outcome.status, outcome.report["verdict"]) == (0, "healthy")
    assert "4 tensors compared: 4 equal" in outcome.stdout


def test_diff_names_each_kind_of_difference():
    w = weight()
    a = {"gone": w + 1, "turned": w + 2, "nan": w, "count": torch.tensor([2**60]), "same": w + 3}
    b = {"new": w, "turned": w.T, "nan": planted(w, (1, 1), NAN), "count": a["count"] + 1, "same": w + 3}
    outcome = diff(a, b)
    assert causes(outcome) == {
        "gone": "missing-key",
        "new": "missing-key",
        "turned": "shape-mismatch",
        "nan": "values-differ",
        "count": "values-differ",
    }
    assert rows(outcome)["nan"]["difference"]["absolute"] == "inf"
    assert "only in A" in outcome.stdout and "only in B" in outcome.stdout


def test_diff_takes_the_users_tolerances():
    a = {"w": 1 + weight()}
    b = {"w": a["w"] * 1.001}
    options = [[], ["--rtol", "2e-3"], ["--rtol", "5e-4"], ["--atol", "2e-3"]]
    assert [diff(a, b, *words).status for words in options] == [1, 0, 1, 0]


def test_diff_pairs_keys_under_a_wrapper_and_bare_arrays():
    a = {"fc.weight": weight(), "fc.bias": weight(16)}
    assert diff(a, {"state_dict": {f"module.{key}": x for key, x in a.items()}}).status == 0
    np.save("one.npy", a["fc.weight"].numpy())
    np.save("other.npy", np.asfortranarray(a["fc.weight"].numpy()))
    assert reporting("diff", "one.npy", "other.npy").status == 0


def test_diff_pairs_a_repeated_key_by_its_file():
    first, second = weight(), weight()
    for folder, change in (("a", 0), ("b", 1)):
        saved({"w": first}, f"{folder}/encoder.safetensors")
        saved({"w": second + change}, f"{folder}/decoder.safetensors")
    findings = reporting("diff", "a", "b").report["findings"]
    assert [finding["stack"][0]["file"] for finding in findings] == ["b/decoder.safetensors"]


def test_diff_does_not_call_quantised_tensors_equal_by_their_scales():
    values = weight(4, 64).numpy()
    kind = gguf.GGMLQuantizationType.Q8_0
    write_gguf("a.gguf", values, kind)
    cases = {"healthy": values, "unchecked": -values, "fault": values * 2}
    for verdict, other in cases.items():
        assert reporting("diff", "a.gguf", write_gguf("b.gguf", other, kind)).report["verdict"] == verdict
