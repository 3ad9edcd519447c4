"""Starts two Jupyter kernels, as a notebook server does, and trains in a cell of each."""

from pathlib import Path

from jupyter_client import KernelManager

CELL = "import probe, regression; probe.hold('kernel {}', regression.train_alone())"

managers = [KernelManager(transport="ipc", ip=str(Path(f"kernel{index}").resolve())) for index in range(2)]
for manager in managers:
    manager.start_kernel(cwd=Path(__file__).parent)
clients = [manager.client() for manager in managers]
for index, client in enumerate(clients):
    client.start_channels()
    client.wait_for_ready(60)
    client.execute(CELL.format(index))
for manager, client in zip(managers, clients):
    while (reply := client.get_shell_msg())["msg_type"] != "execute_reply":
        pass
    assert reply["content"]["status"] == "ok", reply["content"]
    client.stop_channels()
    manager.shutdown_kernel()
