"""Makes one step of the replicas' steps. Read `replicas`, then `strategy`."""
