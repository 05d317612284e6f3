name: repair
out: ???
# The importance matrix that the file was made with, for rows that must be quantized again.
imatrix: null
# Causes whose differences are deliberate, and are left as they are.
keep: []
html: null
