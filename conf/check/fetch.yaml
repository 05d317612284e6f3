# `make conf` writes this file from the check's settings class.
name: fetch
