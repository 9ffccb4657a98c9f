"""The job module. Of a cluster it knows an address, a token and a way to read run folders."""
