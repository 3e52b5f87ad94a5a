"""One Ray node, as a process: ``python ray_node.py SETTINGS``, where the JSON settings are Ray's own.

``ray start`` will join a second node only in the mode in which Ray finds its address by way of a public DNS server.
"""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.utils import write_ray_address

fixed = {
    "object_store_memory": 100_000_000,
    "include_dashboard": False,
    "include_log_monitor": False,
    "no_monitor": True,
}
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
settings = json.loads(sys.argv[1])
if not settings.get("include_dashboard"):
    Node.start_api_server = lambda *_, **__: None  # it starts even with the dashboard off, and takes seconds
node = Node(RayParams(**fixed | ports | settings), head="gcs_address" not in settings)
# As ``ray start`` does. Without it, a job joins whichever of this machine's clusters it comes upon.
write_ray_address(node.gcs_address, node.get_temp_dir_path())
print("The node is up.", flush=True)
signal.pause()
