"""One call of the script's own code, under observation. It shows whether a substitute may stand in for such calls."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from . import allowed
from .refusal import MOVE_IT_OUT, RETURN_IT, Refusal, definition_of, place_of
from .survey import WITHOUT_A_HOOK, Survey
from .tracing import Call, Trace, aten, memory_of, tensors_in

WITH_TENSORS = "compute with tensors instead; `torch.where` takes the place of an `if`"


class Rehearsal:
    """Within `with rehearsal.observing(...)`, the code runs to its end as it always does, whatever is found.

    If there is a `refusal` after that, the call must count, since it may have done things that cannot be undone.
    """

    def __init__(self, function: Callable, inputs: list[Tensor], has_gradients: bool, device: torch.device) -> None:
        # Recording imports this. Unless a torch optimizer has done so already, that would look like the script's code.
        importlib.import_module("torch._dynamo")
        self.function = function
        self.device = device
        self.survey = Survey(has_gradients)
        self.survey.place = definition_of(function)
        self.trace = InspectedTrace(inputs, self)
        self.refusal: Refusal | None = None
        self.validation_place: str | None = None  # a line where a distribution checks its arguments
        self.names_gradients = False  # whether any code, torch's included, reads or sets a `grad`
        self.trusted: set[int] = set()  # the ids of codes that have been judged in another way
        self.frames: list[FrameType] = []  # the user's that are running, the innermost last

    @contextlib.contextmanager
    def observing(self, arguments: Iterable[Any] = (), trusted: Iterable[CodeType] = ()) -> Iterator[None]:
        """`arguments` are those of the call that are neither data nor numbers."""
        self.trusted = set(map(id, trusted))
        self.attempt(self.survey.reach, self.function, "the function")
        for argument in arguments:
            self.attempt(self.survey.reach, argument, "an argument")
        if any(vars(tensor) for tensor in self.trace.inputs):
            self.refuse(Refusal("is given a tensor that has attributes", "pass those as arguments of their own"))

        if self.device.type != "cpu":
            self.device_random_state = torch.get_device_module(self.device).get_rng_state(self.device)
        inputs_before = [tensor.clone() for tensor in self.trace.inputs]
        in_this_thread = torch.autograd.set_multithreading_enabled(False)  # or a GPU's backward pass is out of sight
        with in_this_thread, MethodInspector(self), self.trace.recording(), tracing_python(self.on_call):
            yield

        self.watch = self.survey.watch()
        if change := self.watch.change():
            self.refuse(Refusal(f"changes `{change.name}`, which outlives the call", RETURN_IT, change.place))
        if not all(map(has_same_values, self.trace.inputs, inputs_before)):  # batch norm writes without declaring it
            self.refuse_writing_to_an_input()
        reached = {memory_of(weight.tensor) for weight in self.survey.weights}
        if any(tensor.requires_grad and memory_of(tensor) not in reached for tensor in self.trace.outsiders):
            self.refuse(Refusal("uses a weight that the runner cannot find", "make it a parameter of the agent"))

    def undo(self) -> None:
        """Put back all that the call, or any repetition of it, has changed."""
        self.trace.undo()
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(self.device_random_state, self.device)
        for weight in self.survey.weights:
            if weight.tensor.is_leaf:
                weight.tensor.grad = weight.gradient

    # ---- Refusing ----------------------------------------------------------------------------------------------------

    def place(self) -> str | None:
        """The line that is running, in a file of the user's own if there is one."""
        own = [frame for frame in self.frames if not allowed.is_in_a_package(frame.f_code.co_filename)]
        frames = own or self.frames
        return place_of(frames[-1].f_code, frames[-1].f_lineno) if frames else definition_of(self.function)

    def refuse(self, refusal: Refusal) -> None:
        refusal.place = refusal.place or self.place()
        self.refusal = self.refusal or refusal

    def refuse_writing_to_an_input(self) -> None:
        advice = "use an operation that makes a new tensor, or keep the tensor as a buffer of a module"
        self.refuse(Refusal("writes into a tensor that it was given", advice))

    def attempt(self, step: Callable, *arguments: Any) -> None:
        """Take a step of the survey. Nothing is raised, since that would break off the script's code."""
        if self.refusal:
            return
        try:
            with torch._C.DisableTorchFunction():  # looking at a tensor is not the script's doing
                step(*arguments)
        except Refusal as refusal:
            self.refuse(refusal)
        except Exception as error:  # an object that does not behave like its kind
            self.refuse(Refusal(f"uses something that the runner cannot follow ({error!r})", MOVE_IT_OUT))

    # ---- Python's events ---------------------------------------------------------------------------------------------

    def on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        code = frame.f_code
        module = frame.f_globals.get("__name__", "")
        if self.refusal or id(code) in self.trusted:
            return None
        if self.survey.knows(code):
            self.frames.append(frame)
            self.attempt(self.survey.enter, code)
            self.on_line(frame, "line", None)  # a generator goes on in the middle of a line
            return self.on_line
        if module.startswith(allowed.READERS):
            self.attempt(self.enter_library, frame)
        elif not allowed.is_library(module) and not is_part_of_a_package(frame):
            problem = "is called in a way that the runner cannot follow, as a hook or a patch is"
            self.refuse(Refusal(problem, "call it by its name", place_of(code)))
        return None

    def on_line(self, frame: FrameType, event: str, _argument: Any) -> Any:
        if event == "return":
            self.frames.pop()
        elif event == "line":
            self.survey.place = self.place()
            self.attempt(self.survey.read_line, frame.f_code, frame.f_lineno)
        return self.on_line

    def enter_library(self, frame: FrameType) -> None:
        if frame.f_code is nn.Module.__getattr__.__code__:  # it reads that one attribute
            self.survey.use_name(frame.f_locals["name"])
            return
        if frame.f_globals is not vars(nn.modules.module):  # which only passes calls on, and torch.compile patches it
            self.survey.watch_library_code(frame.f_code, frame.f_globals)
        for value in list(frame.f_locals.values()):
            self.survey.hand_to_library(value)

    # ---- Torch's events ----------------------------------------------------------------------------------------------

    def on_operation(self, call: Call) -> None:
        operation = call.operation
        if is_validation(self.trace.calls):
            self.validation_place = self.validation_place or self.place()
        elif operation.namespace != "aten":
            self.refuse(Refusal(f"uses {operation}, which is not one of torch's own operations", MOVE_IT_OUT))
        elif allowed.gives_python_a_value(call):
            self.refuse(Refusal("takes a number out of a tensor, or branches on one", WITH_TENSORS))
        elif allowed.has_a_shape_that_depends_on_values(call):
            problem = "makes a tensor whose shape depends on the data"
            self.refuse(Refusal(problem, "keep all rows, and mask them with `torch.where`"))
        elif any(self.trace.names.get(memory_of(tensor), "").startswith("input") for tensor in written_by(call)):
            self.refuse_writing_to_an_input()

    def on_torch_function(self, function: Any, arguments: list[Any]) -> None:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):  # an attribute of a tensor
            is_allowed = name == "__get__" or function.__self__.__name__ in allowed.SETTABLE
            name = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
            is_allowed = is_allowed and allowed.is_allowed_on_a_tensor(name)
            self.names_gradients |= name == "grad"
        elif name in allowed.CONSTRUCTORS:
            is_allowed = not tensors_in([value for value in arguments if isinstance(value, list | tuple)])
        else:
            is_allowed = not hasattr(Tensor, name) or allowed.is_allowed_on_a_tensor(name)

        if is_allowed or not self.frames:  # outside the user's lines, only trusted code runs
            return
        if name in allowed.CONSTRUCTORS:
            self.refuse(Refusal("makes a tensor from a list of tensors", "use `torch.stack`"))
        elif name.endswith("hook"):
            self.refuse(Refusal("adds a hook to a tensor", WITHOUT_A_HOOK))
        elif name in ("__float__", "__int__", "__index__", "__format__", "__array__"):
            self.refuse(Refusal("takes a number out of a tensor", WITH_TENSORS))
        else:
            self.refuse(Refusal(f"uses a tensor's `{name}`, which the runner cannot follow", MOVE_IT_OUT))


class InspectedTrace(Trace):
    def __init__(self, inputs: list[Tensor], rehearsal: Rehearsal) -> None:
        super().__init__(inputs)
        self.rehearsal = rehearsal

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if self.rehearsal.refusal:  # the tensors may be of any kind by now
            return operation(*arguments, **options or {})
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            with torch._C.DisableTorchFunction():
                return super().__torch_dispatch__(operation, types, arguments, options)
        finally:
            sys.settrace(tracer)

    def inspect(self, call: Call) -> None:
        self.rehearsal.on_operation(call)


class MethodInspector(TorchFunctionMode):
    """Sees the methods of tensors, some of which work without an operation that a trace would record."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self.rehearsal = rehearsal

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        self.rehearsal.on_torch_function(function, [*arguments, *options.values()])
        return function(*arguments, **options)


@contextlib.contextmanager
def tracing_python(on_call: Callable) -> Iterator[None]:
    earlier, was_collecting = sys.gettrace(), gc.isenabled()
    gc.disable()  # it would run finalizers that have nothing to do with the call
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)
        if was_collecting:
            gc.enable()


def is_part_of_a_package(frame: FrameType) -> bool:
    """Whether this is code that torch or the runner uses for its own purposes."""
    if not frame.f_builtins:  # the constructor of a named tuple
        return True
    return allowed.is_in_a_package(frame.f_globals.get("__file__") or "")


def is_validation(calls: list[Call]) -> bool:
    """Whether the latest call is a distribution's test of its arguments, which raises an error unless it passes."""
    operations = [call.operation for call in calls[-2:]]
    return operations == [aten._is_all_true.default, aten._local_scalar_dense.default] and calls[-1].result is True


def written_by(call: Call) -> list[Tensor]:
    schema = call.operation._schema
    if not schema.is_mutable:
        return []
    values = dict(zip([argument.name for argument in schema.arguments], call.arguments, strict=False)) | call.options
    return tensors_in([values.get(argument.name) for argument in schema.arguments if argument.is_write])


def has_same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | (first != first)).all())
