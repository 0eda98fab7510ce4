"""RDMA on a real verbs stack: Soft-RoCE, in an emulated machine. The tests in guest_*.py run inside it."""
