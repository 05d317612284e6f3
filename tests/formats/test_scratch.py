from logitproof.formats.scratch import scratch_folder


def test_a_folder_in_use_outlives_another_writer_beside_it(tmp_path):
    with scratch_folder(tmp_path) as first:
        (first / "half").write_text("written")
        with scratch_folder(tmp_path):
            assert (first / "half").exists()
    assert list(tmp_path.iterdir()) == []
