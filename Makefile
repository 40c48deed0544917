# docs/testing.md describes these targets.

PYTEST_ARGS ?= -n 4
BENCH ?= $(basename $(notdir $(wildcard tests/bench/*.py)))
SLURM_ROOTS ?= target/slurm-roots

VENV := .venv/installed
# The private cluster needs root for its namespaces and its users.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
RUSTC = $(shell rustc --print sysroot)/bin/rustc
RIG = $(SUDO) env PYTHONPATH=tests PYTHONDONTWRITEBYTECODE=1 RUSTC=$(RUSTC)
BINDGEN := --locked --manifest-path scripts/spank-bindings/Cargo.toml --target-dir target/bindings

.PHONY: test demo bench lint bindings check-bindings debug release test-packages lint-packages
.PHONY: test-releases target/bindings/sys.rs

test: debug $(VENV)
	cargo test --locked --workspace
	$(RIG) .venv/bin/pytest $(PYTEST_ARGS)

test-releases: debug $(VENV) | $(SLURM_ROOTS)/trixie $(SLURM_ROOTS)/forky
	for root in $|; do $(RIG) GPUPOWER_SLURM_ROOT=$$root .venv/bin/pytest $(PYTEST_ARGS) || exit; done

$(SLURM_ROOTS)/trixie:
	@scripts/install-packages debian-archive-keyring debootstrap
	$(SUDO) scripts/make-slurm-root trixie $@

# Debian 12 does not know the key that signs forky.
$(SLURM_ROOTS)/forky: | $(SLURM_ROOTS)/trixie
	$(SUDO) scripts/make-slurm-root forky $@ --keyring=$|/usr/share/keyrings/debian-archive-keyring.gpg

demo: debug $(VENV)
	@$(RIG) .venv/bin/python tests/demo.py

bench: release $(VENV)
	cargo build --locked --workspace --release --examples
	@for name in $(BENCH); do \
		$(RIG) GPUPOWER_BINARIES=target/release GPUPOWER_TRACES="$(TRACES)" \
			.venv/bin/python -P tests/bench/$$name.py || exit; \
	done

lint: check-bindings $(VENV)
	cargo fmt --all --check
	cargo fmt --manifest-path scripts/spank-bindings/Cargo.toml --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy
	git grep -lE '^#!.*\b(ba)?sh\b' -- ':!*.md' ':!*.py' ':!*.rs' | xargs shellcheck

bindings: target/bindings/sys.rs
	cp $< spank-plugin/src/sys.rs

check-bindings: target/bindings/sys.rs
	diff -u spank-plugin/src/sys.rs $<

target/bindings/sys.rs: lint-packages
	mkdir -p $(@D)
	cargo run --quiet $(BINDGEN) > $@
	rustfmt --edition 2024 $@

debug: test-packages
	cargo build --locked --workspace

release: test-packages
	cargo build --locked --workspace --release

$(VENV): tests/requirements.txt | test-packages
	python3 -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

test-packages:
	@command -v cargo > /dev/null || { echo "cargo is missing: install Rust with rustup" >&2; exit 1; }
	@scripts/install-packages gcc libc6-dev munge python3-venv slurm-client slurmctld slurmd time \
		mariadb-client-core mariadb-server-core slurmdbd

lint-packages: test-packages
	@scripts/install-packages libclang-dev libslurm-dev shellcheck
