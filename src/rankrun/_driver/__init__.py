"""Runs a job: gathers its nodes, follows its ranks, and says how it ended.

    Job                 the handle for the caller's thread. All else runs on the driver's.
      RestartLoop       one Attempt after another; on a node that joins another's job, a Relay in its place
        Gatherer        gets the nodes, by a Membership: LaunchedNodes, or JoinedNodes at a coordinator
        Attempt         starts the ranks, and carries out what its Verdict and WindDown order
          Node          an AgentNode, or a RelayNode for another rankrun

Features are not in here. They are observers, which the front door passes in: see observing.py.
"""
