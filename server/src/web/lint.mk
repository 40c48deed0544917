# Lints the page and checks its types. Nothing is built: the browser gets the files as they are.

WEB_TOOLS := target/web-tools

.PHONY: lint-web
lint-web: $(WEB_TOOLS)/installed
	cd server/src/web && $(abspath $(WEB_TOOLS))/node_modules/.bin/biome ci --error-on-warnings page
	$(WEB_TOOLS)/node_modules/.bin/tsc --project server/src/web

$(WEB_TOOLS)/installed: server/src/web/package.json server/src/web/package-lock.json
	@command -v npm > /dev/null || scripts/install-packages npm
	mkdir -p $(@D)
	cp $^ $(@D)
	cd $(@D) && npm ci --ignore-scripts --no-audit --no-fund --no-update-notifier
	touch $@
