"""Makes the faults of --inject happen. A job without that option imports nothing of this.

rank.py      counts steps or collectives, stops at each fault's, and carries it out
driver.py    lets each fire once, and the ranks of one step go on together
endings.py   says in the report which did fire, and fails the job for any that did not
"""
