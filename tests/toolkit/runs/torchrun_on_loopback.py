"""
torchrun, with its store on 127.0.0.1 alone; by itself it listens on every interface.

This prints the store's port to standard error, for a second node. torchrun finds the store already
open in its process, and shares it.
"""

import socket
import sys

from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore(
    "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
)
print(port, file=sys.stderr, flush=True)
run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
