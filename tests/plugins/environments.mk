# The TensorRT releases that tests/plugins/test_releases.py creates the plugins with. Each folder goes at the front of a
# worker's import path, so it holds only what differs from .venv. A major version's bindings share one lean runtime.
TENSORRT_BINDINGS := 10.9.0.34 10.13.3.9.post1 10.16.1.11 11.1.0.106
TENSORRT_PACKAGES := $(TENSORRT_BINDINGS:%=tensorrt-cu12-bindings-%) tensorrt-lean-cu12-libs-10.16.1.11
# NumPy 1.26 has no build for a later Python.
TENSORRT_PACKAGES += $(shell $(PYTHON) -c "import sys; print('numpy-1.26.4' * (sys.version_info < (3, 13)))")
TENSORRT_RELEASES := $(TENSORRT_PACKAGES:%=.frameworks/tensorrt/%/installed)

.frameworks/tensorrt/%/installed: | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) $(shell echo $* | sed -E 's/-([0-9])/==\1/')
	touch $@
