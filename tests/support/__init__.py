"""What the tests share: tiny checkpoints, engines without Ray, and processes."""
