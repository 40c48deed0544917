BINDGEN := cargo run --quiet --locked --manifest-path scripts/spank-bindings/Cargo.toml --target-dir target/bindings

.PHONY: bindings check-bindings target/bindings/sys.rs

bindings: target/bindings/sys.rs
	cp $< spank-plugin/src/sys.rs

check-bindings: target/bindings/sys.rs
	diff -u spank-plugin/src/sys.rs $<

target/bindings/sys.rs:
	mkdir -p $(@D)
	$(BINDGEN) > $@
	rustfmt --edition 2024 $@
