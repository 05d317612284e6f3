# A trace file that an engine wrote.
name: recorded
path: ???
