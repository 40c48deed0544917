# The fault campaign. tests/README.md describes it.

# Each seed plays 2,000 steps.
SOAK_SEEDS ?= 0..5000
SOAK_JOBS ?= 2000

.PHONY: soak soak-simulation soak-sabotage soak-slurm

soak: soak-simulation soak-sabotage soak-slurm

soak-simulation:
	SEEDS=$(SOAK_SEEDS) cargo test --locked --release -p gpupower-ledger --test disorder -- --nocapture in_any_disorder

soak-sabotage: $(VENV)
	.venv/bin/python -B tests/soak/sabotage.py

soak-slurm: debug $(VENV)
	$(RIG) .venv/bin/python tests/soak/campaign.py --jobs $(SOAK_JOBS)
	$(RIG) .venv/bin/python tests/soak/campaign.py --jobs $(SOAK_JOBS) --standby
