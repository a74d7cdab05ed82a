"""`review`: a page on loopback for deciding on an audit's proposals."""
