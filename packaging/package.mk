.PHONY: lint-licences
.PHONY: test-releases

SLURM_ROOTS ?= target/slurm-roots

test-releases: debug $(VENV) | $(SLURM_ROOTS)/trixie $(SLURM_ROOTS)/forky
	for root in $|; do $(RIG) GPUPOWER_SLURM_ROOT=$$root .venv/bin/pytest $(PYTEST_ARGS) || exit; done

$(SLURM_ROOTS)/trixie:
	@scripts/install-packages debian-archive-keyring debootstrap
	$(SUDO) scripts/make-slurm-root trixie $@

# Debian 12 does not know the key that signs forky.
$(SLURM_ROOTS)/forky: | $(SLURM_ROOTS)/trixie
	$(SUDO) scripts/make-slurm-root forky $@ --keyring=$|/usr/share/keyrings/debian-archive-keyring.gpg
