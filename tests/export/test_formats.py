"""Exports against `predict`, on rows and batch sizes that the export never saw."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import dubito
from dubito import export, likelihoods, methods
from dubito.core.inputs import take_rows
from tests.conformance import all_entries
from tests.zoo import ZOO, assert_untouched, snapshot, specimen

ENTRIES = {entry.name: entry for entry in all_entries()}
slow = pytest.mark.slow


def fitted(method, name, **options):
    case = specimen(name)
    return dubito.fit(case.network, case.train, case.likelihood(), ENTRIES[method].quick, **options)


def named(x):
    if isinstance(x, tuple):
        return {f"x{k}": tensor for k, tensor in enumerate(x)}
    return x if isinstance(x, dict) else {"x": x}


def in_runtime(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    assert {value.shape[0] for value in (*session.get_inputs(), *session.get_outputs())} == {"rows"}

    def run(**tensors):
        values = session.run(None, {name: tensor.numpy() for name, tensor in tensors.items()})
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, map(torch.from_numpy, values), strict=True))

    return run


def exported(form, posterior, example, folder, **options):
    if form == "module":
        return export.to_module(posterior, example, **options)
    pytest.importorskip("onnxruntime")
    export.to_onnx(posterior, example, folder / "model.onnx", **options)
    return in_runtime(folder / "model.onnx")


def assert_predicts(run, posterior, x, level=0.9, draws=None, tolerance=1e-4):
    for rows in (slice(None), slice(7, 8)):
        part = take_rows(x, rows)
        p = posterior.predict(part, draws)
        for name, actual in run(**named(part)).items():
            if name in ("lower", "upper"):
                expected = p.interval(level)[name == "upper"]
            else:
                expected = p.prediction_set(level) if name == "prediction_set" else getattr(p, name)
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10)


def pairs():
    """Each kind of posterior as a module, and one of each kind of graph as ONNX."""
    usual = {
        ("Laplace", "lstm"),
        ("Laplace", "hugging_face_classifier"),
        ("Laplace", "thousand_classes"),
        ("Laplace.kronecker", "cnn"),
        ("Laplace.diagonal", "tied_embedding"),
        ("Laplace.low_rank", "heteroscedastic"),
        ("Ensemble", "cnn"),
        ("Ensemble", "transformer"),
        ("SWAG", "cnn"),
        ("MeanField", "one_logit"),
        ("MCDropout", "mlp"),
        ("SGLD", "float64"),
        ("NaturalPosteriorNetwork", "mlp"),
    }
    wide = {(method, name) for method in ENTRIES for name in ("cnn", "heteroscedastic")}
    wide |= {(method, name) for method in ("Laplace", "Ensemble") for name in ZOO}
    for method, name in sorted(usual | wide):
        if name != "control_flow":
            yield pytest.param(
                "module", method, name, marks=[] if (method, name) in usual else slow
            )
    yield "onnx", "Laplace", "two_inputs"
    yield "onnx", "MCDropout", "mlp"
    more = {("NaturalPosteriorNetwork", "cnn"), ("GaussianProcessHead", "one_logit")}
    more |= {("Laplace", "transformer"), ("Laplace.kronecker", "transposed_convolution")}
    more |= {("Ensemble", name) for name in ("gpt2_lora", "unet", "lstm")}
    for method, name in sorted((usual | more) - {("MCDropout", "mlp")}):
        yield pytest.param("onnx", method, name, marks=slow)


@pytest.mark.parametrize(("form", "method", "name"), list(pairs()))
def test_methods_and_networks(form, method, name, tmp_path):
    case, posterior = specimen(name), fitted(method, name)
    before = snapshot(case.network)
    run = exported(form, posterior, take_rows(case.train[0], slice(3)), tmp_path)
    assert_predicts(run, posterior, case.test[0], tolerance=0.1 if name == "bfloat16" else 1e-3)
    assert_untouched(case.network, before)


@pytest.mark.parametrize("form", ["module", pytest.param("onnx", marks=slow)])
@pytest.mark.parametrize(
    ("likelihood", "width"),
    [
        (likelihoods.StudentT(), 1),
        (likelihoods.Poisson(), 1),
        (likelihoods.Mixture(), 6),
        (likelihoods.Quantiles(), 3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_likelihoods_with_conformal_intervals(form, likelihood, width, tmp_path):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(200, 2, generator=generator)
    y = torch.poisson((1 + x[:, 0] / 2).exp(), generator)
    network = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, width))
    method = methods.Laplace(start=methods.MAP(epochs=5))
    method = methods.Ensemble(members=2, epochs=5) if width == 3 else method
    posterior = dubito.fit(network, (x[:80], y[:80]), likelihood, method)
    posterior = dubito.calibrate(posterior, (x[80:160], y[80:160]))
    run = exported(form, posterior, x[:4], tmp_path, level=0.8)
    assert {"mean", "variance", "lower", "upper", "unfamiliar"} <= run(x=x).keys()
    assert_predicts(run, posterior, x[160:], level=0.8)


@pytest.mark.parametrize("form", ["module", "onnx"])
def test_a_calibrated_and_loaded_classifier(form, tmp_path):
    case = specimen("cnn")
    first = dubito.calibrate(fitted("Laplace", "cnn", uncertain="last_layer"), case.test)
    dubito.save(first, tmp_path / "posterior")
    loaded = dubito.load(tmp_path / "posterior", case.network)
    run = exported(form, loaded, case.train[0][:2], tmp_path, level=0.95)
    x = torch.cat([case.train[0], 9 * case.train[0].flip(2)] * 20)  # more than one block of rows
    results = run(x=x)
    assert list(results) == ["probs", "epistemic", "aleatoric", "prediction_set", "unfamiliar"]
    assert 0 < results["unfamiliar"].float().mean() < 1
    assert_predicts(run, first, x, level=0.95)
    if form == "onnx":
        assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("form", ["module", pytest.param("onnx", marks=slow)])
def test_a_gaussian_process(form, tmp_path):
    case = specimen("mlp")
    posterior = dubito.gp.fit(*case.train)
    assert_predicts(exported(form, posterior, case.train[0], tmp_path), posterior, case.test[0])


@pytest.mark.parametrize("form", ["module", pytest.param("onnx", marks=slow)])
def test_unfamiliar_images_that_are_averaged_down(form, tmp_path):
    x = torch.randn(120, 3, 15, 13, generator=torch.Generator().manual_seed(0))
    network = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 1)
    )
    data = x, x.mean((1, 2, 3))
    posterior = dubito.fit(network, data, likelihoods.Gaussian(), methods.MAP(epochs=1))
    posterior = dubito.calibrate(posterior, data)
    assert_predicts(
        exported(form, posterior, x, tmp_path),
        posterior,
        x * torch.rand(120, 1, 1, 1, generator=torch.Generator().manual_seed(1)) * 3,
    )


def test_outputs_and_draws_are_chosen():
    posterior, x = fitted("MeanField", "one_logit"), specimen("one_logit").test[0]
    outputs = ["mean", "std", "log_probs", "prediction_set"]
    module = export.to_module(posterior, x, outputs=outputs, draws=3, level=0.7)
    assert list(module(x)) == outputs
    assert_predicts(module, posterior, x, level=0.7, draws=3)


def test_a_program_is_of_plain_operations_and_holds_no_example(tmp_path):
    posterior, x = fitted("Ensemble", "mlp"), specimen("mlp").test[0]
    with torch.inference_mode():
        program = export.to_program(posterior, x[:4])
    assert program.example_inputs is None
    assert_predicts(lambda x: program.module()(x), posterior, x)
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    assert_predicts(lambda x: loaded.module()(x), posterior, x)
    calls = [node.target for node in loaded.graph.nodes if node.op == "call_function"]
    assert all(
        getattr(call, "namespace", None) == "aten" or "built-in" in str(call) for call in calls
    )


class Options(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def forward(self, input, gain):
        return gain * self.layer(input.view(len(input), -1)).squeeze()


def test_a_mapping_keeps_its_names_and_builds_in_its_settings():
    x, y = specimen("mlp").train
    inputs = {"input": x, "gain": 2.0}
    method = methods.Laplace(start=methods.MAP(epochs=2))
    posterior = dubito.fit(Options(), (inputs, y), likelihoods.Gaussian(), method)
    results = export.to_program(posterior, inputs).module()(input=x[:9])
    torch.testing.assert_close(results["variance"], posterior.predict(inputs).variance[:9])


def test_export_changes_neither_the_posterior_nor_global_state():
    def state():
        backends = torch.backends
        flags = backends.mkldnn.enabled, backends.cudnn.enabled, backends.cuda.flash_sdp_enabled()
        return flags, torch.compiler.is_exporting(), torch.get_rng_state().tolist()

    posterior, x = fitted("MeanField", "mlp"), specimen("mlp").test[0]
    before, mean = state(), posterior.predict(x).mean
    for buffer in export.to_module(posterior, x).buffers():
        buffer.zero_()
    assert state() == before
    assert torch.equal(posterior.predict(x).mean, mean)


class Wrapped(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.layer = step, nn.Linear(3, 1)

    def forward(self, x):
        return self.layer(self.step(x))


def wrapped(step):
    return dubito.fit(
        Wrapped(step), specimen("mlp").train, likelihoods.Gaussian(), methods.MAP(epochs=1)
    )


@pytest.mark.parametrize(
    "step",
    [lambda x: x - x.mean(0), lambda x: torch.from_numpy(abs(x.numpy())) + x],
    ids=["batch statistics", "NumPy"],
)
def test_a_graph_that_would_be_wrong_is_refused(step):
    with pytest.raises(dubito.UnavailableError, match=r"`mean` is off by.*that row alone"):
        export.to_module(wrapped(step), specimen("mlp").test[0])


def test_a_failure_leaves_the_earlier_file(tmp_path):
    pytest.importorskip("onnxruntime")
    (path := tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(dubito.UnavailableError, match=r"networks\.py:\d+ \(`if hidden"):
        export.to_onnx(fitted("Laplace", "control_flow"), specimen("control_flow").test[0], path)
    with pytest.raises(dubito.UnavailableError, match=r"bfloat16.*network\.float"):
        export.to_onnx(fitted("MAP", "bfloat16"), specimen("bfloat16").test[0], path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "earlier"


def test_an_operation_that_goes_row_by_row_is_named():
    posterior = wrapped(lambda x: x + torch.histc(x, 3, -9, 9).min() * 0)
    with pytest.raises(dubito.UnavailableError, match=r"any number of rows.*histc"):
        export.to_module(posterior, specimen("mlp").test[0])


@slow
def test_an_operation_that_onnx_lacks_is_named(tmp_path):
    pytest.importorskip("onnxruntime")
    with pytest.raises(dubito.UnavailableError, match=r"ONNX cannot express.*i0.*to_program"):
        export.to_onnx(wrapped(torch.i0), specimen("mlp").test[0], tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_file_that_would_be_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("dubito.export.onnx_file"), "MOST_BYTES", 100)
    with pytest.raises(dubito.UnavailableError, match=r"less than 2 GiB.*fewer `draws`"):
        export.to_onnx(fitted("Ensemble", "mlp"), specimen("mlp").test[0], tmp_path / "model.onnx")


def test_what_needs_a_search_or_random_numbers_is_refused():
    x = specimen("mlp").test[0]
    with pytest.raises(dubito.UnavailableError, match=r"search.*dubito\.calibrate"):
        export.to_module(fitted("Ensemble", "mlp"), x, outputs=["lower"])
    case = specimen("cnn")
    adaptive = dubito.calibrate(fitted("MAP", "cnn"), case.test, score="adaptive")
    with pytest.raises(dubito.UnavailableError, match="score='threshold'"):
        export.to_module(adaptive, case.test[0])


def test_bad_arguments(tmp_path):
    posterior, x = fitted("MAP", "mlp"), specimen("mlp").test[0]
    for example, options, message in [
        (x[:1], {}, "two or more different"),
        (torch.zeros(8, 3), {}, "only equal rows"),
        (x[:, :2], {}, r"fails on rows of shape \(2,\)"),
        (x, {"outputs": ["median"]}, "must be one of 'mean'"),
        (x, {"outputs": ["probs"]}, "`probs` is for labels"),
        (x, {"outputs": ["unfamiliar"]}, "calibrate"),
        (x, {"level": 90}, "level must lie"),
        (x, {"draws": 0}, "draws must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            export.to_module(posterior, example, **options)
    with pytest.raises(TypeError, match="Expected a posterior"):
        export.to_module(specimen("mlp").network, x)
    with pytest.raises(TypeError, match="example comes before the path"):
        export.to_onnx(posterior, tmp_path / "model.onnx", x)


@slow
def test_without_the_extra_the_error_says_what_to_install():
    code = "import sys, dubito; sys.modules['onnxruntime'] = None; dubito.export.to_onnx(0, 0, 'a')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[onnx]"' in result.stderr


def test_a_tiny_constant_that_guards_a_division_is_kept(tmp_path):
    class Shares(nn.Linear):
        def forward(self, x):
            return super().forward(x / (x.sum(1, keepdim=True) + 1e-8))

    x = torch.rand(40, 4, generator=torch.Generator().manual_seed(0))
    posterior = dubito.fit(
        Shares(4, 1), (x, x[:, 0]), likelihoods.Gaussian(), methods.MAP(epochs=3)
    )
    assert_predicts(exported("onnx", posterior, x[:8], tmp_path), posterior, 0 * x)
