name: provenance_complete
