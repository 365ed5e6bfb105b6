"""Faults of the kinds that RL code really has, planted in copies of the scripts to show that they get caught.

A fault lists its wordings, as (the text that a script has, what the fault makes of it). The first that fits counts.
"""

from pathlib import Path

from catalog import BY_NAME

STORE = "true_next_obs(next_obs, info)"
MASK = "next_values * ~terminated"
UNSEEDED = "np.random.default_rng()"
SHUFFLE = "shuffled_rows = torch.randperm(batch_size, device=run.device)"
STORE_PLAYERS_NEXT_OBS = (
    "(reward, terminated, truncated, was_present)); steps[-1] = (run.tensor(by_player(obs)), *steps[-1][1:])"
)
ON_POLICY = {
    "wrong sign": [
        ("return -torch.minimum(", "return torch.minimum("),
        ("policy_loss = -(", "policy_loss = ("),
        ("one_step_returns = rewards + ", "one_step_returns = -rewards + "),
    ],
    "stores the next observation": [
        ("steps.append((seen,", "steps.append((next_seen,"),
        ("steps.append((view,", "steps.append((next_view,"),
        ("(reward, terminated, truncated, was_present))", STORE_PLAYERS_NEXT_OBS),
        ("steps.append((state,", "steps.append((run.tensor(obs),"),
        ("steps.append((image,", "steps.append((run.tensor(obs),"),
        ("images[:-1]", "images[1:]"),
        ("transition = (previous_obs,", "transition = (self.obs,"),
        ("steps.append((obs,", "steps.append((next_obs.reshape(obs.shape),"),
    ],
    "no discounting": [
        ("args.gamma, args.gae_lambda)", "0.0, args.gae_lambda)"),
        ("truncations, gamma, gae_lambda)", "truncations, 0.0, gae_lambda)"),
        ("args.gamma, args.q_lambda)", "0.0, args.q_lambda)"),
    ],
    "no bootstrap at a time limit": [(MASK, "next_values * ~(terminated | truncated)")],
    "bootstraps from the reset": [
        (STORE, "next_obs"),
        ("true_next_obs(raw_obs, info)", "raw_obs"),
        ("true_next_obs(obs, info))", "obs)"),
        ("memory_after(true_next_obs(obs, info),", "memory_after(obs,"),
        ("true_next_parts(next_obs, info)", "next_obs"),
        ("next_values = agent.value(next_states)\n", "next_values = agent.value(states.roll(-1, 0))\n"),
    ],
    "no done mask": [(MASK, "next_values")],
    "time limit overrides termination": [(MASK, "next_values * (~terminated | truncated)")],
    "sum crosses time limits": [
        ("goes_on = ~(terminated | truncated)", "goes_on = ~terminated"),
        ("_lambda * ~(terminated | truncated)", "_lambda * ~terminated"),
    ],
    "unseeded noise": [
        (SHUFFLE, f"shuffled_rows = run.tensor({UNSEEDED}.permutation(batch_size))"),
        ("(presence, run.rng)", f"(presence, {UNSEEDED})"),
        ("    while run.keep_going(", "    torch.seed()\n    while run.keep_going("),
        ("    while ranks.keep_going(", "    torch.seed()\n    while ranks.keep_going("),
        ("    while population.keep_going(", "    torch.seed()\n    while population.keep_going("),
    ],
    "optimizer not saved": [
        (", optimizer=optimizer", ""),
        (", optimizer=self.optimizer", ""),
        ("        optimizer=optimizer,\n", ""),
        ("        policy_optimizer=policy_optimizer,\n", ""),
    ],
}
REPLAY = {
    "stores the next observation": [("buffer.add(obs, action,", "buffer.add(next_obs, action,")],
    "no bootstrap at a time limit": [
        (f"{STORE}, terminated)", f"{STORE}, terminated | _truncated)"),
        (f"{STORE}, terminated, ", f"{STORE}, terminated | truncated, "),
        ("reached_obs, terminated, ", "reached_obs, terminated | truncated, "),
    ],
    "bootstraps from the reset": [(STORE, "next_obs"), ("true_next_parts(next_obs, info)", "next_obs")],
    "no done mask": [
        (MASK, "next_values"),
        ("discounts = discounts * ~batch.terminated", "pass"),
        (" * ~self.terminated[steps]", ""),
    ],
    "no target update": [("target_weight.lerp_(weight, tau)", "pass")],
    "unseeded noise": [
        ("args.batch_size, run.rng,", f"args.batch_size, {UNSEEDED},"),
        ("args.batch_size, run.rng)", f"args.batch_size, {UNSEEDED})"),
        ("beta, run.rng)", f"beta, {UNSEEDED})"),
        ("args.sequence_length, run.rng,", f"args.sequence_length, {UNSEEDED},"),
    ],
    "buffer not saved": [(", buffer=buffer", ""), ("        buffer=buffer,\n", ""), (', "buffer": buffer', "")],
}
MONTE_CARLO = {
    "wrong sign": [("return -(discounts", "return (discounts")],
    "no discounting": [("monte_carlo_returns(rewards, args.gamma)", "monte_carlo_returns(rewards, 0.0)")],
    "unseeded noise": ON_POLICY["unseeded noise"],
    "optimizer not saved": ON_POLICY["optimizer not saved"],
}
TABLE = {
    "wrong sign": [("target = reward.item()", "target = -reward.item()")],
    "no bootstrap at a time limit": [("if terminated.item() else", "if (terminated | _truncated).item() else")],
    "bootstraps from the reset": [("true_next_obs(obs, info).item()", "obs.item()")],
    "no done mask": [("0.0 if terminated.item() else ", "")],
    "unseeded noise": [("epsilon, run.rng)", f"epsilon, {UNSEEDED})")],
}
OFFLINE = {
    "wrong sign": [("weights = (beta * advantages)", "weights = (-beta * advantages)")],
    "no bootstrap at a time limit": [("episode.terminations.ravel()", "episode.terminations | episode.truncations")],
    "no done mask": [(MASK, "next_values")],
}
ANY_OFFLINE = {
    "unseeded noise": [("run.rng.integers(", f"{UNSEEDED}.integers(")],
    "optimizer not saved": [(", optimizer=optimizer", ""), ("        actor_optimizer=actor_optimizer,\n", "")],
}
IMPOSSIBLE = {("crossq_continuous_action", "no target update")}  # it has no target network


def faults_of(script):
    """Every fault of the script's family, with its wordings. `plant` fails if the script has none of them."""
    family = REPLAY if script.has("buffer_size") else ON_POLICY
    if script.one_env:
        family = TABLE if script.tabular else MONTE_CARLO
    if script.offline:
        family = ANY_OFFLINE | (OFFLINE if script.has("gamma") else {})
    return {fault: wordings for fault, wordings in family.items() if (script.name, fault) not in IMPOSSIBLE}


def plant(script_name, fault):
    """Write a copy of the script with the fault in it, and return its path."""
    script = BY_NAME[script_name]
    source = script.path.read_text()
    fitting = [(old, new) for old, new in faults_of(script)[fault] if old in source]
    assert fitting, f"{script_name} has no line for the fault {fault!r}; add its wording to tests/support/mutants.py"
    old, new = fitting[0]
    if ", _truncated, " not in source:  # this script has a use for it
        new = new.replace("_truncated", "truncated")
    assert source.count(old) == 1, f"{script_name} has {old!r} more than once"
    path = Path(f"broken_{script_name}.py")
    path.write_text(source.replace(old, new))
    return path
