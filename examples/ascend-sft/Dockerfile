# openEuler's image has OpenRLHF, CANN and torch_npu, but no Ray. Build this on the node:
#   docker build -t openrlhf-ascend .
FROM openeuler/openrlhf:0.11.2-torch_npu2.11.0-cann9.1.0-python3.12-oe2403sp4
RUN python3 -m pip install --no-cache-dir 'ray[default]==2.55.0' 'modelscope-hub>=0.5'
