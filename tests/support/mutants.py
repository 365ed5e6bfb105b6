"""Faults of the kinds that RL code really has, planted in copies of the scripts to show that they get caught."""

from pathlib import Path

from catalog import BY_NAME

STORE = "true_next_obs(next_obs, info)"
ON_POLICY = {
    "wrong sign": ("return -torch.minimum(", "return torch.minimum("),
    "stores the next observation": ("steps.append((obs,", "steps.append((next_obs,"),
    "no discounting": ("args.gamma, args.gae_lambda)", "0.0, args.gae_lambda)"),
    "no bootstrap at a time limit": ("next_values * ~terminated", "next_values * ~(terminated | truncated)"),
    "bootstraps from the reset": (STORE, "next_obs"),
    "no done mask": ("next_values * ~terminated", "next_values"),
    "time limit overrides termination": ("next_values * ~terminated", "next_values * (~terminated | truncated)"),
    "sum crosses time limits": ("gae_lambda * ~(terminated | truncated)", "gae_lambda * ~terminated"),
    "unseeded noise": ("noise in run.rng.", "noise in np.random.default_rng()."),
    "optimizer not saved": (", optimizer=optimizer", ""),
}
REPLAY = {
    "stores the next observation": ("buffer.add(obs, action,", "buffer.add(next_obs, action,"),
    "no bootstrap at a time limit": (f"{STORE}, terminated)", f"{STORE}, terminated | _truncated)"),
    "bootstraps from the reset": (STORE, "next_obs"),
    "no done mask": ("next_values * ~terminated", "next_values"),
    "no target update": ("target_weight.lerp_(weight, tau)", "pass"),
    "unseeded noise": ("args.batch_size, run.rng,", "args.batch_size, np.random.default_rng(),"),
    "buffer not saved": (", buffer=buffer", ""),
}

# Where a script says the same thing in other words: (the text that it has, what the fault makes of it).
OTHER_WORDINGS = {
    "stores the next observation": [("seen.append(obs)", "seen.append(next_obs)")],
    "no bootstrap at a time limit": [(f"{STORE}, terminated, ", f"{STORE}, terminated | truncated, ")],
    "no done mask": [("(discounts * ~batch.terminated)", "discounts")],
    "unseeded noise": [
        ("beta, run.rng)", "beta, np.random.default_rng())"),
        ("outputs + rng.gumbel(", "outputs + np.random.default_rng().gumbel("),
        ("enumerate(run.rng.random(", "enumerate(np.random.default_rng().random("),
    ],
    "optimizer not saved": [(", optimizers=optimizers", "")],
}


def faults_of(script):
    """The faults for which the script has a line to break."""
    source = script.path.read_text()
    faults = REPLAY if script.has("buffer_size") else ON_POLICY
    if script.has("q_lambda"):
        faults = {name: [text.replace("gae_lambda", "q_lambda") for text in edit] for name, edit in faults.items()}
    wordings = [(name, edit) for name in faults for edit in [*OTHER_WORDINGS.get(name, []), faults[name]]]
    return {name: (old, new) for name, (old, new) in wordings if old in source}


def plant(script_name, fault):
    """Write a copy of the script with the fault in it, and return its path."""
    script = BY_NAME[script_name]
    old, new = faults_of(script)[fault]
    source = script.path.read_text()
    assert source.count(old) == 1
    path = Path(f"broken_{script_name}.py")
    path.write_text(source.replace(old, new))
    return path
