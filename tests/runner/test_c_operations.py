"""Every translation into C gives what torch gives: on masked and extreme rows, NaN and ties, in any layout."""

import functools
import inspect
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import distributions, nn
from torch.nn import functional
from torch.testing import assert_close

from c_cases import CASES, DRAWS
from catalog import needs_compiler
from onefile_runner.jit import c_draws, c_elementwise, c_indexing, c_program, c_reductions
from onefile_runner.jit.c_operations import TRANSLATIONS, name_of, needs_no_code, translate
from onefile_runner.jit.c_program import Program
from onefile_runner.jit.c_source import NoTranslation, Source
from onefile_runner.jit.tracing import Trace, tensors_in

pytestmark = [needs_compiler, pytest.mark.usefixtures("seed_torch")]
seeded = functools.partial(
    settings,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # a failure prints the element that is wrong, so there is little to shrink
    suppress_health_check=list(HealthCheck),
)
FLOAT32 = torch.finfo(torch.float32)
MASKS = [-math.inf, -1e8, FLOAT32.min]
SPECIAL = [*MASKS, math.inf, math.nan, FLOAT32.max, 1e8, 0.0, -0.0, 1.0, 0.5, -95.0, 88.5, 1e-40]
ROUNDING = 1e-5  # as a share of a result's size
WIDE = ["avx512f", "avx"] if c_program.TARGET else []  # instructions that other processors lack


@st.composite
def arrays(draw, shape):
    """Rows of several kinds, with a few special numbers among them."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    specials = draw(st.lists(st.sampled_from(SPECIAL) | st.floats(width=32), max_size=2))
    size = draw(st.sampled_from([1, 1, 1, 5, 40, 1e-3, 1e-20, 1e8, 1e30]))
    values = size * rng.normal(size=shape)
    for row in values.reshape(-1, shape[-1]):
        match rng.choice(["plain", "ties", "far from 0", "special", "masked", "all alike"]):
            case "ties":
                row[:] = rng.integers(-2, 3, len(row))
            case "far from 0":
                row += 1e4 * size
            case "special" if specials:
                row[rng.integers(len(row), size=2)] = rng.choice(specials, 2)
            case "masked" if specials:
                row[rng.random(len(row)) < 0.7] = rng.choice(MASKS)
            case "all alike":
                row[:] = rng.choice([row[0], *specials])
    return torch.tensor(values, dtype=torch.float32)


def inputs_of(x, y, z):
    """What the cases take, from three tensors of shape (layers, rows, columns). All but two are views."""
    indices = (z.nan_to_num(0).clamp(-1e3, 1e3).abs() * 7).long() % x.shape[-1]
    views = {"row": z[0, -1], "column": z[..., :1], "other_column": z[..., -1:]}
    return SimpleNamespace(x=x, y=y, z=z, **views, indices=indices, mask=z > 0)


def compiled(function, *examples):
    """`function` as a program in C, which takes tensors of the same shapes as `examples`."""
    with (trace := Trace([])).recording():
        results = function(*examples)
    program = Program(trace, tensors_in(results))

    def run(*tensors):
        for example, tensor in zip(examples, tensors, strict=True):
            example.copy_(tensor)
        program()
        return results

    return run


def all_cases(dtype):
    return {name: case for name, case in CASES.items() if dtype == torch.float32 or not case.only_float32}


@functools.cache
def program_of_all_cases(shape, dtype=torch.float32, layouts=("dense", "transposed", "dense")):
    layers, rows, columns = shape
    makers = {
        "dense": lambda: torch.ones(shape, dtype=dtype),
        "transposed": lambda: torch.ones(layers, columns, rows, dtype=dtype).mT,
        "with gaps": lambda: torch.ones(layers, rows + 1, 2 * columns, dtype=dtype)[:, 1:, ::2],
    }
    examples = [makers[layout]() for layout in layouts]
    inputs = inputs_of(*examples)

    def run_cases(*_):
        return {name: case.function(inputs) for name, case in all_cases(dtype).items()}

    run = compiled(run_cases, *examples, inputs.indices, inputs.mask)
    return lambda given: run(given.x, given.y, given.z, given.indices, given.mask)


def is_right(actual, expected, exact, scale):
    """For each element: whether it is within rounding of torch's float32, or else of torch's float64."""
    if not actual.is_floating_point():
        return (actual == expected) | (actual == exact)
    right = ~actual.isfinite() & ~expected.isfinite() & exact.isfinite()  # both have overflowed
    right |= (scale > FLOAT32.max) & ~(exact.isnan() & actual.isfinite())  # the order of the terms decides on overflow
    reaches_the_limit = exact.abs() > FLOAT32.max * (1 - ROUNDING)
    right |= reaches_the_limit & (actual == exact * math.inf)
    right |= expected.isfinite() & exact.isfinite() & ((actual - exact).abs() <= (expected - exact).abs())  # or nearer
    for reference in [expected, exact]:
        allowed = ROUNDING * (reference.abs().nan_to_num(0, 0) + scale) + 1e-36
        right |= (actual - reference).abs() <= allowed
        right |= (actual == reference) | (actual.isnan() & reference.isnan())
    return right


@pytest.mark.parametrize(
    ("shape", "dtype", "layouts", "count"),
    [
        ((2, 6, 19), torch.float32, ("dense", "transposed", "dense"), 40),
        pytest.param((2, 6, 19), torch.float32, ("dense", "transposed", "dense"), 300, marks=pytest.mark.slow),
        pytest.param((3, 17, 4), torch.float32, ("dense", "dense", "dense"), 100, marks=pytest.mark.slow),
        pytest.param((2, 20, 64), torch.float32, ("transposed", "with gaps", "with gaps"), 100, marks=pytest.mark.slow),
        pytest.param((2, 3, 17), torch.float64, ("with gaps", "dense", "transposed"), 100, marks=pytest.mark.slow),
    ],
)
def test_every_operation_gives_what_torch_does(shape, dtype, layouts, count):
    run = program_of_all_cases(shape, dtype, layouts)
    faults = {}  # the first of each case

    @seeded(max_examples=count)
    @given(st.tuples(*[arrays(shape)] * 3))
    def check(tensors):
        inputs = inputs_of(*[tensor.to(dtype) for tensor in tensors])
        precise = SimpleNamespace(**{name: widened(tensor) for name, tensor in vars(inputs).items()})
        precise.absolute = SimpleNamespace(**{name: sizes_of(tensor) for name, tensor in vars(precise).items()})
        results = run(inputs)
        for name, case in all_cases(dtype).items():
            actuals = tensors_in(results[name])
            scales = case.scale(precise)
            scales = scales if isinstance(scales, list) else [scales] * len(actuals)
            references = [tensors_in(case.function(inputs)), tensors_in(case.function(precise))]
            for actual, expected, exact, scale in zip(actuals, *references, scales, strict=True):
                if actual.equal(expected):
                    continue
                wrong = ~is_right(actual, expected, exact, scale)
                if wrong.any():
                    faults.setdefault(name, f"{actual[wrong][0]}, not {expected[wrong][0]} or {exact[wrong][0]}")

    check()
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())


def widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def sizes_of(tensor):
    return tensor.abs() if tensor.is_floating_point() else tensor


@pytest.mark.parametrize("value", [-1e8, -12345.678, FLOAT32.min])
def test_a_row_of_equal_numbers_loses_no_digit(value):
    shape = (2, 6, 19)
    run = program_of_all_cases(shape, torch.float32, ("dense", "transposed", "dense"))
    results = run(inputs_of(*torch.full((3, *shape), value)))
    assert_close(results["log_softmax"][0], torch.full(shape, -math.log(19)))
    assert_close(results["softmax"][0], torch.full(shape, 1 / 19))
    assert not any(part.any() for part in [*results["var"], *results["std"], results["layer norm without weights"]])


def test_log_softmax_of_four_masked_actions():
    logits = torch.full((1, 4), -1e8)
    run = compiled(lambda x: x.log_softmax(-1), torch.zeros(1, 4))
    assert_close(run(logits), torch.full((1, 4), -math.log(4)))


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_torchs_and_raises_where_that_does(name):
    run = compiled(DRAWS[name], torch.ones(2, 4))
    raised = set()

    def outcome(function, x):
        torch.manual_seed(0)
        try:
            return function(x), torch.get_rng_state()
        except RuntimeError:
            return None

    def compare(x):
        expected = outcome(DRAWS[name], x)
        assert_close(outcome(run, x), expected, equal_nan=True)
        raised.add(expected is None)

    @seeded(max_examples=60)
    @given(arrays((2, 4)), st.sampled_from([torch.abs, torch.relu, torch.clone]))
    def check(x, prepare):
        compare(prepare(x))

    check()
    for row in [[0, 0, 0, 0], [1, 1, -0.1, 1], [1, math.nan, 1, 1], [1, math.inf, 1, 1], [0, 0, 1e-30, 0]]:
        compare(torch.tensor([[1.0, 1, 1, 1], row]))
    assert raised == {False, name != "standard normal"}


def calls_of(function):
    with (trace := Trace([])).recording():
        function()
    return [call for call in trace.calls if not needs_no_code(call.operation)]


def lines_of(code):
    """Those of a function's body, and of the functions within it."""
    lines = {line for _, _, line in code.co_lines() if line and line > code.co_firstlineno}
    return lines.union(*[lines_of(part) for part in code.co_consts if inspect.iscode(part)])


def test_the_cases_cover_every_translation_and_each_line_of_it():
    inputs = inputs_of(*torch.rand(3, 2, 6, 19))
    calls = calls_of(lambda: [case.function(inputs) for case in CASES.values()])
    calls += calls_of(lambda: [draw(inputs.x[0]) for draw in DRAWS.values()])
    assert {name_of(call.operation) for call in calls} == set(TRANSLATIONS)

    executed = set()

    def note(frame, _event, _argument):
        executed.add((frame.f_code.co_filename, frame.f_lineno))
        return note

    earlier = sys.gettrace()
    sys.settrace(note)
    try:
        for call in calls:
            translate(Source(), call)  # which raises if the case would only test torch against itself
    finally:
        sys.settrace(earlier)
    for module in [c_elementwise, c_indexing, c_reductions, c_draws]:
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__:
                assert {(module.__file__, line) for line in lines_of(function.__code__)} <= executed, name


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.add(x, alpha=2),
        lambda x: x.div(2, rounding_mode="floor"),
        lambda x: torch.exp(x, out=x),
        lambda x: x.norm(1),
        lambda x: x.norm(1, dim=0),
        lambda x: x.argmax(),
        lambda x: x % -2,
        lambda x: x.all(dim=[]),
        lambda x: functional.elu(x, 0.5),
        lambda x: torch.addmm(x, x, x, beta=0),
        lambda x: torch.multinomial(x, 2),
        lambda x: torch.normal(x),
        lambda x: x.normal_(2),
        lambda x: torch.normal(x, x, generator=torch.Generator()),
    ],
)
def test_another_form_of_an_operation_is_left_to_torch(function):
    x, source = torch.rand(3, 3), Source()
    with pytest.raises(NoTranslation):
        translate(source, calls_of(lambda: function(x))[-1])
    assert source.steps == []


def test_common_layers_losses_and_validation_are_translated_whole():
    activations = [nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.LeakyReLU(), nn.ELU(), nn.Mish(), nn.Softplus()]
    network = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.LayerNorm(4, elementwise_affine=False), *activations)
    x, targets, actions = torch.randn(5, 3), torch.rand(5, 4), torch.zeros(5, dtype=torch.long)

    def backward():
        outputs = network(x)
        losses = [loss(outputs, targets) for loss in [nn.MSELoss(), nn.SmoothL1Loss(), nn.HuberLoss()]]
        losses.append(distributions.Categorical(logits=outputs, validate_args=True).log_prob(actions).mean())
        losses.append(distributions.Categorical(outputs.softmax(-1), validate_args=True).entropy().mean())
        losses.append(distributions.Normal(outputs, outputs.exp(), validate_args=True).log_prob(targets).mean())
        sum(losses).backward()

    left_to_torch = set()
    for call in calls_of(backward):
        try:
            translate(Source(), call)
        except NoTranslation:
            left_to_torch.add(name_of(call.operation))
    assert left_to_torch <= {"_local_scalar_dense"}  # by which Python reads whether the arguments were valid


def test_exponentials_keep_their_relative_precision_over_their_whole_range():
    x = torch.linspace(-87, 88.7, 10_001)
    run = compiled(lambda x: [x.exp(), x.sigmoid(), x.tanh()], x.clone())
    exact = [x.double().exp(), x.double().sigmoid(), x.double().tanh()]
    assert_close(run(x), exact, atol=0, rtol=1e-6, check_dtype=False)


@pytest.mark.parametrize("narrowing", [[], *[pytest.param([f"-mno-{name}"], marks=pytest.mark.slow) for name in WIDE]])
def test_matrix_products_of_every_shape_and_layout(narrowing, monkeypatch):
    monkeypatch.setattr(c_program, "TARGET", c_program.TARGET + narrowing)
    monkeypatch.setattr(c_program, "build", c_program.build.__wrapped__)
    pairs = []
    for rows, depth, columns in [(1, 9, 5), (6, 1, 1), (7, 300, 17), (13, 5, 33), (70, 128, 256), (64, 64, 70)]:
        for share_of_zeros in [0, 0.7]:
            left, right = torch.randn(2, rows, depth), torch.randn(2, depth, columns)
            left *= torch.rand_like(left) >= share_of_zeros
            right[1, -1, -1] = math.inf  # which a zero makes NaN
            pairs += [(left, right), (left.mT.contiguous().mT, right.mT.contiguous().mT), (left[0, ::2], right[0])]
    with (trace := Trace([])).recording():
        products = [left @ right for left, right in pairs]
    for product in products:
        product.fill_(torch.nan)
    Program(trace, products)()
    exact = [(left.double() @ right.double()).float() for left, right in pairs]
    assert_close(products, exact, atol=1e-4, rtol=1e-5, equal_nan=True)
