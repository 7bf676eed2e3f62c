# The real Triton Inference Server, out of NVIDIA's wheel, which is for x86-64 Linux with glibc 2.35 or later.
# Its model process needs NumPy 1 and a shared libpython, which not every Python comes with.
TRITON_SERVER := .frameworks/server/installed

$(TRITON_SERVER): tests/serving/environments.mk
	rm -rf $(@D)
	$(CONDA) create --quiet --yes --prefix ./$(@D) --channel conda-forge python=3.10 pip
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps nvidia-pytriton==0.7.0 numpy==1.26.4 onnxruntime==1.23.2
	cd $(@D)/lib/python3.10/site-packages/pytriton/tritonserver/backends/python && \
		ln -sf ../../python_backend_stubs/3.10/triton_python_backend_stub .
	touch $@
