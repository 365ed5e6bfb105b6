"""The properties that `cleanrl check` tests, how each is judged, and where to look when it fails."""

from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType

from cleanrl.tools.check.compiled import departure_of_compiled_weights
from cleanrl.tools.check.inputs import has_teacher, is_offline
from cleanrl.tools.check.tasks import Doors, Quiz
from cleanrl.tools.check.trials import Refused, Trials, first_difference
from cleanrl.tools.check.variables import lines_that_set, unnamed_variables
from cleanrl.tools.machine import usable_cores


@dataclass(frozen=True)
class Property:
    name: str
    advice: str
    suspects: str = field(compare=False)  # a regular expression for the lines of a script that bear on it


REWARD = Property(
    "learns from reward",
    "Check the sign of each loss, that the optimizer holds the right weights and steps, and that each reward is stored "
    "with the action that earned it.",
    r"\.(step|backward)\(|\boptim\.[A-Z]|^def \w*(policy_loss|actor_loss|soft_value)|(policy|actor)_loss = "
    r"|td_error = ",
)
OBSERVATION = Property(
    "uses its observation",
    "Check that the observation stored with an action is the one from before it, that shuffling keeps rows together, "
    "and that no loss broadcasts (batch, 1) against (batch,).",
    r"\.(append|add)\(.*,|\bobs = .*next_|randperm\(|def \w*(minibatches|sample)\(|state = .*obs\b.*item",
)
DELAY = Property(
    "credits delayed reward",
    "Check that later rewards and next values reach the target, and that the target network, if any, is updated.",
    r"^def \w*(gae|returns?|targets?|move_towards)\(|\b(gae|\w+_returns|move_towards)\(|next_\w*values? = ",
)
TIME_LIMIT = Property(
    "bootstraps at a time limit",
    "Only `terminated` may mask the next value. That value must come from the episode's true last observation "
    "(true_next_obs), not from the first one of the next episode, and from a critic that is trained.",
    r"(~|not |1 - )\(?[\w.]*terminat|true_next_obs\(|\.(append|add)\(.*terminat|if \(?terminat",
)
TERMINATION = Property(
    "does not bootstrap at termination",
    "Check that `terminated` is stored, and that it zeroes the next value even when `truncated` is also true.",
    r"(gamma|discounts?) \* .*next_|(~|not |1 - )\(?[\w.]*terminat|\.(append|add)\(.*terminat"
    r"|if terminat",
)
SEPARATION = Property(
    "keeps episodes apart",
    "Sums along time (GAE, lambda and n-step returns) must be cut at both terminations and truncations.",
    r"^def \w*(gae|returns?)\(|(~|not |1 - )\(?.*truncat|_lambda \*",
)
SEED = Property(
    "repeats from a seed",
    "Draw random numbers from run.rng or torch, and keep the clock and unseeded generators out of training. An "
    "environment must draw from its own np_random, which `cleanrl check --env-id` alone tests.",
    r"default_rng\(|Random\(|Generator\(|\.seed\(|\btime\.\w|urandom|space\.sample\(|\brandom\.\w+\(",
)
RESUME = Property(
    "resumes exactly",
    "Whatever carries over between iterations (networks, optimizers, schedules, buffers, counters) must be named in "
    "run.start, or be computed from run.global_step.",
    r"\b(run|team|population)\.start\(",
)
COMPILED = Property(
    "the compiled weights follow the eager ones",
    "What --compile runs is not what the script says. Train with --no-compile, and please report the edit as a bug.",
    r"run\.(compile|accelerate)\b|args\.compile\b|_hook\(",
)
EXACTNESS = [SEED, RESUME, COMPILED]  # these need no known answer, so any task will do
PROPERTIES = [REWARD, OBSERVATION, DELAY, TIME_LIMIT, TERMINATION, SEPARATION, *EXACTNESS]
IMITATION = Property(
    "imitates its data",
    "Check the sign of the loss, that the optimizer steps, and that each action is paired with the observation from "
    "before it.",
    r"\.(log_prob|step|backward)\(|\.append\(.*,",
)
TEACHER = Property(
    "follows its teacher",
    "Check that the distillation loss compares the student with the teacher on the same observations, and that it "
    "reaches the gradient with a positive weight.",
    r"distill\w*_loss\b.* = |^def distill|\* distill|weight=",
)


def properties_of(script: ModuleType) -> list[Property]:
    """An offline script with no discount learns nothing from rewards, so it is judged as an imitator.

    A Monte Carlo method declares that it never bootstraps, so a time limit ends its returns.
    """
    if is_offline(script) and not hasattr(script.Args, "gamma"):
        return [IMITATION, *EXACTNESS]
    if not getattr(script, "BOOTSTRAPS", True):
        return [tested for tested in PROPERTIES if tested is not TIME_LIMIT]
    return [TEACHER, *PROPERTIES] if has_teacher(script) else PROPERTIES


# A failure here would make the verdicts on the others meaningless.
PREREQUISITES = {
    OBSERVATION: [REWARD],
    DELAY: [REWARD, OBSERVATION],
    TIME_LIMIT: [REWARD, OBSERVATION, DELAY],
    TERMINATION: [REWARD, OBSERVATION],
    SEPARATION: [REWARD, OBSERVATION],
    RESUME: [SEED],
    COMPILED: [SEED],
}

# For each hall of Doors: the property that it tests, and what the wrong door means.
HALLS = {
    "delay": (DELAY, "It took 0.5 now and -1 two steps later, over 0 now and 1 later."),
    "time_limit": (TIME_LIMIT, "Cut off by a time limit, it ignored the value of the state that it had reached."),
    "termination": (TERMINATION, "It gave up a reward for the sake of a state that comes after termination."),
    "both": (TERMINATION, "It treated a step that was terminated and truncated at once as a time limit."),
    "leak_termination": (SEPARATION, "It gave up a reward for one in the next episode, after a termination."),
    "leak_time_limit": (SEPARATION, "It gave up a reward for one in the next episode, after a time limit."),
}


Verdict = tuple[Property, str | None]  # with what was seen to go wrong, None if it holds, or a `NotJudged`
ANSWERS = [0, 1, 1, 0]
WALK_WORK = 0.8


def examine(trials: Trials, wanted: Collection[Property] = PROPERTIES) -> Iterator[Verdict]:
    """Each `wanted` property in turn. The user's own task may allow only one instance, so its runs take turns."""
    pool = ThreadPoolExecutor(1 if trials.own_task else min(usable_cores(), 4))
    try:
        lessons = start_lessons(pool, trials, wanted)
        runs = start_learning(pool, trials, wanted)
        if SEED in wanted or RESUME in wanted:
            walk = pool.submit(trials.walk, "walk", WALK_WORK)
        if SEED in wanted:
            walk_again = pool.submit(trials.walk, "walk-again", WALK_WORK)
        if RESUME in wanted:
            resumed = pool.submit(judge_resume, trials, walk)
        if COMPILED in wanted:
            departure = pool.submit(departure_of_compiled_weights, trials)

        yield from judge_lessons(trials, lessons)
        yield from judge_learning(trials, runs, wanted)
        if SEED in wanted:
            difference = first_difference(walk.result(), walk_again.result())
            yield SEED, difference and f"Two runs with the same seed part ways: {difference}."
        if RESUME in wanted:
            yield resumed.result()
        if COMPILED in wanted:
            yield COMPILED, departure.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        trials.kill()
        pool.shutdown()


Lessons = dict[Property, list[tuple[list[int], Future[Path]]]]  # the answers that were shown, and the run that saw them


def start_lessons(pool: ThreadPoolExecutor, trials: Trials, wanted: Collection[Property]) -> Lessons:
    """In these, nothing pays: 2 is no choice. Only the data, or the teacher, can say what to do."""
    plans = {
        IMITATION: ([ANSWERS, [1 - answer for answer in ANSWERS]], 1.0),
        TEACHER: ([[0, 0], [1, 1]], 0.03),  # it ends as the student starts to play, before it outgrows the teacher
    }
    lessons: Lessons = {}
    for tested, (examples, work) in plans.items():
        if tested not in wanted:
            continue
        for number, shown in enumerate(examples):
            unpaid = [2] * len(shown)
            run = pool.submit(trials.train, f"example-{number}", Quiz, work, favourites=shown, answers=unpaid)
            lessons.setdefault(tested, []).append((shown, run))
    return lessons


def judge_lessons(trials: Trials, lessons: Lessons) -> Iterator[Verdict]:
    for tested, examples in lessons.items():
        has_followed = all(
            trials.passes(run.result(), exam=question, answers=shown)
            for shown, run in examples
            for question in range(len(shown))
        )
        yield tested, None if has_followed else "Where nothing pays, it did not take the action that it was shown most."


def start_learning(pool: ThreadPoolExecutor, trials: Trials, wanted: Collection[Property]) -> dict[str, Future[Path]]:
    runs = {}
    if REWARD in wanted:
        # The same first weights must learn each answer, so that luck cannot pass for learning. There are two
        # observations, since batch normalisation magnifies rounding errors when its input never varies.
        for best in [0, 1]:
            runs[f"bandit-{best}"] = pool.submit(trials.train, f"bandit-{best}", Quiz, 0.6, answers=[best] * 2)
    if OBSERVATION in wanted:
        # Copies made in hindsight would teach the answers, however wrongly the real steps were stored.
        fixed = {"num_goals": 0} if hasattr(trials.script.Args, "num_goals") else {}
        runs["quiz"] = pool.submit(trials.train, "quiz", Quiz, 1, fixed=fixed, answers=ANSWERS)
    if any(tested in wanted for tested, _ in HALLS.values()):
        runs["doors"] = pool.submit(trials.train, "doors", Doors, 6)
    return runs


def judge_learning(trials: Trials, runs: dict[str, Future[Path]], wanted: Collection[Property]) -> Iterator[Verdict]:
    if REWARD in wanted:
        has_learned = all(trials.passes(runs[f"bandit-{best}"].result(), exam=0) for best in [0, 1])
        symptom = "Of two actions that pay 0 and 1, it did not settle on the one that pays."
        yield REWARD, None if has_learned else symptom
    if OBSERVATION in wanted:
        right = sum(trials.passes(runs["quiz"].result(), exam=question) for question in range(len(ANSWERS)))
        yield OBSERVATION, None if right == 4 else f"It took the paying action for only {right} of 4 observations."
    for tested in [DELAY, TIME_LIMIT, TERMINATION, SEPARATION]:
        if tested in wanted:
            yield tested, first_mistake(trials, runs["doors"].result(), tested)


def first_mistake(trials: Trials, run: Path, tested: Property) -> str | None:
    """What the first wrong door means, among the halls that test this property."""
    for hall in Doors.HALLS:
        halls_property, mistake = HALLS[hall]
        if halls_property is tested and not trials.passes(run, exam=hall):
            return mistake
    return None


def judge_resume(trials: Trials, whole: Future[Path]) -> Verdict:
    stopped = trials.walk("stopped", WALK_WORK, stop_early=True)
    unnamed = unnamed_variables(stopped)
    try:
        resumed = trials.walk("stopped", WALK_WORK)
    except Refused as refusal:
        tested = replace(RESUME, suspects=lines_that_set(unnamed)) if unnamed else RESUME
        return tested, f"The resume is refused: {refusal.cause.removeprefix('--resume: ')}."
    difference = first_difference(whole.result(), resumed)
    return RESUME, difference and f"A run that was stopped and resumed parts from one that was not: {difference}."
