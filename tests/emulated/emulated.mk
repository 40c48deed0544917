# Checks on machines that this one is not. tests/README.md describes them.

# What they download.
EMULATED ?= target/emulated
CGROUP_TESTS ?= tests/test_cgroups.py

ARM := aarch64-unknown-linux-gnu
ARM_MUNGE = $(EMULATED)/libmunge2-arm64

.PHONY: test-arm test-cgroup-v2

test-arm: debug $(VENV) $(THIRD_PARTY) | $(ARM_MUNGE)
	scripts/cross-build $(ARM) --locked --workspace
	$(RIG) ARM_BINARIES=$(or $(CARGO_TARGET_DIR),target)/$(ARM)/debug ARM_MUNGE=$(ARM_MUNGE) \
		.venv/bin/pytest packaging/test_arm.py

$(ARM_MUNGE):
	scripts/unpack-package arm64 libmunge2 $@

# Python's files are compiled here first, since that takes long under emulation.
test-cgroup-v2: export PYTHONPYCACHEPREFIX = $(abspath $(EMULATED))/pycache
test-cgroup-v2: $(if $(GPUPOWER_BINARIES),test-packages,debug) $(VENV) $(EMULATED)/boot/initrd
	@scripts/install-packages busybox-static qemu-system-x86
	@PYTHONDONTWRITEBYTECODE= .venv/bin/pytest --collect-only $(CGROUP_TESTS) > /dev/null || true
	PYTHONPATH=tests tests/emulated/in-machine $(EMULATED)/boot \
		.venv/bin/pytest -p emulated.on_v2 -v $(CGROUP_TESTS)

$(EMULATED)/boot/initrd:
	@scripts/install-packages busybox-static kmod
	scripts/make-boot-files $(@D)
