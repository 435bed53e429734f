"""Runs a job: gathers its nodes, follows its ranks, and says how it ended.

    RankPool            what a front door runs its JobSpec on: see api.py. It keeps the Sessions
    Job                 the handle for the caller's thread. All else runs on a Session's, the driver's
    Lifecycle           opens the logs, starts the observers and the runner, and has the output closed
      RestartLoop       one Attempt after another; on a node that joins another's job, a Relay in its place
        Gatherer        gets the nodes, by a Membership: LaunchedNodes, or JoinedNodes at a coordinator
        Attempt         starts the ranks, and carries out what its Verdict and WindDown order
          Node          an AgentNode, or a RelayNode for another rankrun

Features are not in here. They are observers, which the front door passes in: see observing.py.
"""
