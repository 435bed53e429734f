"""Gives a copy of the project to the nodes that lack it, and brings back what their ranks write.

    both ends    root.py, entries.py       where the project is; a file and the version of its content
                 messages.py, line.py      what the two ends say, each on a thread that may block
                 transfer.py               the files' bytes, which wait aside until all are whole
    the driver   listing.py, credentials.py, editable.py    which files go
                 sending.py, returning.py  the way out and the way back, to each node's destination.py
                 project.py                its entries now
                 outputs.py, waiting.py    what ranks wrote earlier, and what is still on a node
    a node       server.py                 answers the driver
                 slots.py, copy.py         where a copy lies and who may use it; its files
                 own_folder.py             a folder that the node has at the project's own path
                 relocation.py             leads paths into the project to the copy

_driver/shipper.py, _driver/errands.py and _agent/shipments.py tie these to their loops.
"""
