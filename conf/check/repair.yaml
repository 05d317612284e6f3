# `make conf` writes this file from the check's settings class.
name: repair
# The GGUF to write.
out: ???
# The importance matrix that the file was made with.
imatrix: null
# Leave differences of this cause as they are.
keep: []
# Also write the HTML report here.
html: null
