# Installing and packaging (docs/install.md), and the checks that need other Debian trees.

PREFIX ?= /usr/local
UNITDIR ?= $(PREFIX)/lib/systemd/system
# A Rust target to build for, such as aarch64-unknown-linux-gnu. The environment cannot set it.
TARGET =
# Given a folder of binaries, the packages are made from it and nothing is built.
BINARIES ?= $(or $(CARGO_TARGET_DIR),target)$(TARGET:%=/%)/release
PACKAGES ?= target$(TARGET:%=/%)/package
REVISION ?= 1
MAINTAINER ?= The gpupower authors
OLDEST_GLIBC ?= 2.34
SLURM_ROOTS ?= target/slurm-roots
# Their Slurm is 22.05, 24.11 and 26.05.
SUITES ?= bookworm trixie forky

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
PROGRAMS = $(addprefix $(BINARIES)/,gpupower gpupower-hook gpupowerd libspank_gpupower.so)
RELEASE = $(if $(TARGET),cross-)release
ARCHITECTURE = $(or $(shell packaging/architecture $(PROGRAMS)),$(error no one architecture in $(BINARIES)))
# Debian has names of its own.
DEB_ARCHITECTURE = $(or $(DEB_$(ARCHITECTURE)),$$(dpkg --print-architecture))
DEB_aarch64 := arm64
DEB_x86_64 := amd64
GPUPOWER = packaging/run-binary $(BINARIES)/gpupower
THIRD_PARTY := target/third-party-licences.txt
CARGO_DENY_VERSION := 0.19.0
CARGO_DENY := target/cargo-deny-$(CARGO_DENY_VERSION)
STAGE = $(abspath $(PACKAGES))/stage
TO = $(DESTDIR)$(PREFIX)
FILL = sed $(foreach name,PREFIX VERSION REVISION MAINTAINER OLDEST_GLIBC,-e 's|@$(name)@|$($(name))|g')
# Every user's srun reads these files, whatever root's umask is.
WRITE = install -D -m 644 /dev/stdin
UNIT_gpupower := gpupower-agent.service
UNIT_gpupower-server := gpupowerd.service
# $(call script,NAME,PACKAGE) prints one of packaging/scripts.
script = $(FILL) -e 's|@UNIT@|$(UNIT_$2)|g' packaging/scripts/$1
# $(call put,MODE,FILE,FOLDER) renames the file into place, since Slurm may run it at any moment.
put = install -D -m $1 "$(BINARIES)/$2" "$3/.$2.new" && mv -f "$3/.$2.new" "$3/$2"

.PHONY: install install-node install-server uninstall package deb rpm stage built cross-release
.PHONY: reference lint-licences test-releases test-install
.SILENT: stage rpm $(foreach step,stage deb,$(step)-gpupower $(step)-gpupower-server)

install: install-node install-server

# It builds nothing, because root often has no cargo.
built:
	@for file in $(PROGRAMS); do \
		test -e $$file || { echo "$$file is missing: run \`make $(RELEASE)$(TARGET:%= TARGET=%)\` first" >&2; exit 1; }; \
	done

install-node: built
	$(call put,755,gpupower,$(TO)/bin)
	$(call put,755,gpupower-hook,$(TO)/sbin)
	$(call put,644,libspank_gpupower.so,$(TO)/lib/slurm)
	$(FILL) packaging/systemd/gpupower-agent.service | $(WRITE) "$(DESTDIR)$(UNITDIR)/gpupower-agent.service"
	install -d "$(DESTDIR)/etc/gpupower"
	sed -n -e 's|/usr/local|$(PREFIX)|' -e '/^\(Pro\|Epi\)log/p' slurm-conf-examples/slurm.conf | $(WRITE) "$(TO)/share/gpupower/slurm.conf"
	sed -n 's|^required /usr/local|required $(PREFIX)|p' slurm-conf-examples/plugstack.conf | $(WRITE) "$(TO)/share/gpupower/plugstack.conf"
	install -m 644 -t "$(TO)/share/gpupower" slurm-conf-examples/gpupower.toml slurm-conf-examples/topology.* crates/slurm/lua/gpupower.lua
	umask 022 && $(GPUPOWER) manual pages "$(TO)/share/man/man1"
	install -D -m 644 -t "$(TO)/share/man/man8" packaging/man/gpupower-hook.8 packaging/man/spank_gpupower.8
	$(GPUPOWER) manual completions bash | $(WRITE) "$(TO)/share/bash-completion/completions/gpupower"
	$(GPUPOWER) manual completions zsh | $(WRITE) "$(TO)/share/zsh/site-functions/_gpupower"
	$(GPUPOWER) manual completions fish | $(WRITE) "$(TO)/share/fish/vendor_completions.d/gpupower.fish"
	install -D -m 644 -t "$(TO)/share/doc/gpupower" README.md LICENSE*
	install -D -m 644 -t "$(TO)/share/doc/gpupower/docs" docs/*
	$(if $(DESTDIR),,$(call script,after-install,gpupower) | sh)

install-server: built
	$(call put,755,gpupowerd,$(TO)/sbin)
	$(FILL) packaging/systemd/gpupowerd.service | $(WRITE) "$(DESTDIR)$(UNITDIR)/gpupowerd.service"
	install -D -m 644 -t "$(TO)/share/man/man8" packaging/man/gpupowerd.8
	install -D -m 644 -t "$(TO)/share/gpupower/monitoring" monitoring/alerts.yml monitoring/dashboard.json
	$(if $(DESTDIR),,$(call script,after-install,gpupower-server) | sh)

# The config and the history stay.
uninstall:
	$(if $(DESTDIR),,@$(call script,before-removal,gpupower) | sh -s remove)
	$(if $(DESTDIR),,@$(call script,before-removal,gpupower-server) | sh -s remove)
	cd "$(DESTDIR)$(UNITDIR)" 2> /dev/null || exit 0; rm -f gpupower-agent.service gpupowerd.service
	cd "$(TO)" && rm -rf bin/gpupower sbin/gpupower-hook sbin/gpupowerd lib/slurm/libspank_gpupower.so \
		share/gpupower share/doc/gpupower share/man/man1/gpupower*.1 share/man/man8/*gpupower*.8 \
		share/bash-completion/completions/gpupower share/zsh/site-functions/_gpupower \
		share/fish/vendor_completions.d/gpupower.fish

package: deb rpm

cross-release:
	scripts/cross-build $(TARGET) --locked --release

stage: $(if $(filter file,$(origin BINARIES)),$(RELEASE)) $(THIRD_PARTY)
	packaging/check-glibc $(OLDEST_GLIBC) $(PROGRAMS)
	rm -rf $(STAGE) $(PACKAGES)/*.deb $(PACKAGES)/*.rpm
	$(MAKE) --silent install-node PREFIX=/usr UNITDIR=/usr/lib/systemd/system DESTDIR=$(STAGE)/gpupower
	$(MAKE) --silent install-server PREFIX=/usr UNITDIR=/usr/lib/systemd/system DESTDIR=$(STAGE)/gpupower-server
	install -m 644 $(THIRD_PARTY) $(STAGE)/gpupower/usr/share/doc/gpupower
	gzip -9n $(STAGE)/*/usr/share/man/man*/*

stage-%: override PREFIX = /usr
stage-%: stage
	$(call script,after-install,$*) > $(STAGE)/$*.postinst
	$(call script,before-removal,$*) > $(STAGE)/$*.prerm
	find $(STAGE)/$* -mindepth 1 \( -type f -printf '/%P\n' \) -o \( -printf '%%dir /%P\n' \) \
		| grep -E 'gpupower|/usr/lib/slurm$$' > $(STAGE)/$*.files

deb: deb-gpupower deb-gpupower-server

deb-%: stage-%
	cp -a $(STAGE)/$* $(STAGE)/$*.deb
	$(FILL) -e "s|@ARCHITECTURE@|$(DEB_ARCHITECTURE)|" packaging/$*.control | $(WRITE) $(STAGE)/$*.deb/DEBIAN/control
	install -m 755 $(STAGE)/$*.postinst $(STAGE)/$*.deb/DEBIAN/postinst
	install -m 755 $(STAGE)/$*.prerm $(STAGE)/$*.deb/DEBIAN/prerm
	install -D -m 644 LICENSE-MIT $(STAGE)/$*.deb/usr/share/doc/$*/copyright
# Debian's zsh looks elsewhere.
	cd $(STAGE)/$*.deb/usr/share && if [ -d zsh ]; then mv zsh/site-functions zsh/vendor-completions; fi
	dpkg-deb --root-owner-group -Zzstd -z3 --build $(STAGE)/$*.deb $(PACKAGES)

rpm: stage-gpupower stage-gpupower-server
	@command -v rpmbuild > /dev/null || ! command -v apt-get > /dev/null || scripts/install-packages rpm
	$(FILL) packaging/gpupower.spec > $(STAGE)/gpupower.spec
	rpmbuild --quiet -bb --target $(ARCHITECTURE)-linux $(STAGE)/gpupower.spec \
		--define 'stage $(STAGE)' --define '_topdir $(STAGE)/rpm' \
		--define '_dbpath $(STAGE)/rpm/db' --define '_rpmdir $(abspath $(PACKAGES))' \
		--define '_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm'
	ls $(PACKAGES)/*.rpm

# Tests make packages as root.
test test-releases: $(THIRD_PARTY)

$(THIRD_PARTY): Cargo.lock packaging/third-party-licences
	mkdir -p $(@D)
	packaging/third-party-licences > $@.new
	mv $@.new $@

reference:
	cargo run --quiet --locked -p gpupower -- manual reference > target/cli.md
	mv target/cli.md docs/cli.md

lint-licences: $(CARGO_DENY)/bin/cargo-deny
	$< --locked check licenses

# conda-forge's build takes seconds, and compiling it takes minutes.
$(CARGO_DENY)/bin/cargo-deny:
	command -v micromamba > /dev/null \
		&& micromamba create --quiet --yes --prefix $(abspath $(CARGO_DENY)) --channel conda-forge cargo-deny=$(CARGO_DENY_VERSION) \
		|| cargo install --locked --root $(CARGO_DENY) --version $(CARGO_DENY_VERSION) cargo-deny

test-releases: debug $(VENV) | $(addprefix $(SLURM_ROOTS)/,$(SUITES) trixie forky)
	@failed=; for suite in $(SUITES); do \
		echo "== $$suite"; \
		$(RIG) GRES_SEEDS=400 GPUPOWER_SLURM_ROOT=$(SLURM_ROOTS)/$$suite .venv/bin/pytest -m 'not on_host' $(PYTEST_ARGS) || failed="$$failed $$suite"; \
	done; \
	$(RIG) SLURM_ROOTS=$(SLURM_ROOTS) .venv/bin/pytest packaging/test_slurm_upgrade.py || failed="$$failed upgrade"; \
	test -z "$$failed" || { echo "Failed:$$failed" >&2; exit 1; }

# It clones the last commit, and builds there as the user who runs make.
test-install: debug $(VENV) target/0.1.0/built | $(SLURM_ROOTS)/bookworm
	@scripts/install-packages git rpm systemd-container
	$(MAKE) -C target/0.1.0 deb BINARIES=target/release
	$(RIG) BUILDER_PATH="$$PATH" SLURM_ROOTS=$(SLURM_ROOTS) .venv/bin/pytest packaging/test_install.py

# What the tests and the manual's commands run beside Slurm.
IN_EVERY_ROOT := curl,mariadb-client-core,mariadb-server-core,openssl,patch,slurmdbd

# test-install boots this one.
$(SLURM_ROOTS)/bookworm: ALSO := ,make,man-db,rpm,systemd
$(SLURM_ROOTS)/bookworm $(SLURM_ROOTS)/trixie:
	@scripts/install-packages debian-archive-keyring debootstrap
	$(SUDO) scripts/make-slurm-root $(@F) $@ $(IN_EVERY_ROOT)$(ALSO)

# Debian 12 does not know the key that signs forky.
$(SLURM_ROOTS)/forky: | $(SLURM_ROOTS)/trixie
	$(SUDO) scripts/make-slurm-root forky $@ $(IN_EVERY_ROOT) \
		--keyring=$|/usr/share/keyrings/debian-archive-keyring.gpg
