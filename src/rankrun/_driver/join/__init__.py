"""Jobs whose nodes each start their own rankrun. They share no secret, so only status travels."""
