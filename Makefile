# tests/README.md describes these targets.

# The tests mostly wait, so more workers than cores pay.
PYTEST_ARGS ?= -n 6
BENCH ?= $(basename $(notdir $(wildcard tests/bench/*.py)))

VENV := .venv/installed
# The private cluster needs root for its namespaces and its users.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
RUSTC = $(shell rustc --print sysroot)/bin/rustc
RIG = $(SUDO) env PYTHONPATH=tests PYTHONDONTWRITEBYTECODE=1 RUSTC=$(RUSTC)
BINDGEN := --locked --manifest-path scripts/spank-bindings/Cargo.toml --target-dir target/bindings

.DEFAULT_GOAL := release
.PHONY: test demo bench lint bindings check-bindings debug release test-packages lint-packages
.PHONY: target/bindings/sys.rs

test: debug $(VENV)
	cargo test --locked --workspace
	$(RIG) .venv/bin/pytest $(PYTEST_ARGS)

demo: debug $(VENV)
	@$(RIG) .venv/bin/python tests/demo.py $(if $(KEEP),--keep)

bench: $(VENV) $(if $(filter history hook_overhead scale,$(BENCH)),target/0.1.0/built)
	cargo build --locked --workspace --release --lib --bins --examples
	@for name in $(BENCH); do \
		$(RIG) GPUPOWER_BINARIES=target/release GPUPOWER_TRACES="$(TRACES)" \
			.venv/bin/python -P tests/bench/$$name.py || exit; \
	done

# The first release, which benchmarks run beside this build, and from which test-install upgrades.
target/0.1.0/built:
	mkdir -p $(@D)
	git archive 53147fc | tar -x -C $(@D)
	cd $(@D) && cargo build --locked --workspace --release --lib --bins --examples
	touch $@

lint: check-bindings lint-web lint-fuzz lint-licences $(VENV)
	cargo fmt --all --check
	cargo fmt --manifest-path scripts/spank-bindings/Cargo.toml --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
# Users build without the tests' crates, whose features would hide one that a program lacks.
	cargo check --locked
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy
	.venv/bin/python scripts/check_imports.py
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

release:
	cargo build --locked --release

$(VENV): tests/requirements.txt | test-packages
	python3 -m venv .venv
	.venv/bin/pip install --quiet --no-compile --disable-pip-version-check -r $<
	touch $@

test-packages:
	@command -v cargo > /dev/null || { echo "cargo is missing: install Rust with rustup" >&2; exit 1; }
	@scripts/install-packages gcc libc6-dev munge python3-venv slurm-client slurmctld slurmd time \
		mariadb-client-core mariadb-server-core slurmdbd \
		chromium fonts-dejavu-core man-db openssl patch prometheus rpm systemd \
		prometheus-snmp-exporter snmpsim

lint-packages: test-packages
	@scripts/install-packages libclang-dev libslurm-dev shellcheck

include fuzz/fuzz.mk packaging/package.mk server/src/web/lint.mk tests/emulated/emulated.mk tests/soak.mk
