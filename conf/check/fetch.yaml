name: fetch
