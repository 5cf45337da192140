import numpy as np
import pytest
from PIL import Image

from jhash import InputError, embed, load_dataset, read_collection
from jhash.encoders import embed_class_names, load_encoder


def write_images(directory, *names):
    """Writes images whose gray level is their index, which identifies them in a pixel view."""
    for gray_level, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 5), gray_level).save(directory / name, "PNG")


def get_gray_levels(data):
    return data.views["image"][:, 0, 0, 0].tolist()


def get_row_classes(data):
    return ["|".join(data.class_names[row]) for row in data.labels]


def read_csv(directory, text):
    (directory / "items.csv").write_text(text, encoding="utf-8")
    return read_collection(directory / "items.csv")


def test_embed_gives_labels_and_class_vectors_for_class_directories(tmp_path, tiny_bert):
    names = ["cat/a.PNG", "cat/more/b.jpg", "loose.png", "sea_lion/a.png"]
    write_images(tmp_path / "set/images", *names, "cat/._a.png", ".thumbnails/a.png", "cat/a.xcf")
    (tmp_path / "set/images/cat/up").symlink_to(tmp_path / "set")
    data = embed(read_collection(tmp_path / "set"), "pixels:4", tiny_bert)
    assert data.ids.tolist() == [f"images/{name}" for name in names]
    assert (get_gray_levels(data), get_row_classes(data)) == (
        [0, 1, 2, 3],
        ["cat", "cat", "", "sea_lion"],
    )
    np.testing.assert_array_equal(data.class_vectors, load_encoder(tiny_bert)(["cat", "sea lion"]))


@pytest.mark.parametrize("names", [("a.png", "b.png"), ("0/a.png", "n0144/b.png")])
def test_embed_loads_no_text_encoder_without_captions_or_descriptive_class_names(tmp_path, names):
    write_images(tmp_path, *names)
    data = embed(read_collection(tmp_path), "pixels:4", "/no/such/encoder")
    assert (get_gray_levels(data), data.class_vectors) == ([0, 1], None)


def test_embed_preserves_list_split_when_an_image_is_unreadable(tmp_path):
    write_images(tmp_path / "photos", "a 1.png", "b.png", "in/c.png", "q.png")
    (tmp_path / "train.txt").write_text("b.png 0 1\n")
    (tmp_path / "database.txt").write_text(
        "missing.png 1 0\na 1.png 1 1\nb.png 0 1\nin\\c.png 1 0\n"
    )
    (tmp_path / "test.txt").write_text("q.png 0 1\n")
    with pytest.raises(InputError, match=r"none of the 5 images exists.*--root"):
        embed(read_collection(tmp_path), "pixels:4")
    with pytest.warns(UserWarning, match=r"missing\.png"):
        data = embed(read_collection(tmp_path, root=tmp_path / "photos"), "pixels:4")
    gray_level = np.array(get_gray_levels(data))
    parts = [sorted(gray_level[rows]) for rows in (data.train, data.database, data.query)]
    assert parts == [[1], [0, 1, 2], [3]]
    assert data.labels[gray_level.argsort()].tolist() == [[1, 1], [0, 1], [1, 0], [0, 1]]


def test_embed_repeats_features_for_rows_that_share_an_image(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    items = read_csv(tmp_path, "File;Caption\n" + "b.png;sea\na.png;sky\n" * 2)
    data = embed(items, "pixels:4", None)
    assert data.ids.tolist() == ["b.png", "a.png", "b.png#2", "a.png#2"]
    assert get_gray_levels(data) == [1, 0, 1, 0]
    assert data.query.tolist() in ([0, 2], [1, 3])


def test_embed_builds_vocabulary_from_training_texts_only(tmp_path):
    items = read_csv(tmp_path, "text\n" + "".join(f"all word{row}\n" for row in range(10)))
    data = embed(items, text_encoder="bag-of-words")
    assert (list(data.views), data.ids.tolist()) == (["text"], [*range(10)])
    vocabulary = load_encoder(data.encoders["text"]).vocabulary
    assert vocabulary == ["all", *(f"word{row}" for row in data.train)]


def test_embed_rejects_encoder_of_wrong_view_and_missing_encoder(tmp_path):
    texts = read_csv(tmp_path, "text\nsky\n")
    with pytest.raises(InputError, match="pixels encodes images"):
        embed(texts, text_encoder="pixels")
    with pytest.raises(InputError, match="nothing to embed"):
        embed(texts, text_encoder=None)


def test_launcher_writes_data_file_with_encoder_specs(tmp_path, tiny_bert, launch):
    write_images(tmp_path, "a.png", "b.png")
    (tmp_path / "bad.png").write_text("not an image")
    read_csv(
        tmp_path, "image,text,labels\nb.png,red,cat|dog\nbad.png,sea,cat\n,sea,\na.png,blue,dog"
    )
    flags = ["--input=items.csv", "--output=out/data.npz", "--image_encoder=pixels:4"]
    result = launch("embed", *flags, "--text_encoder=bert", cwd=tmp_path)
    assert "bad.png is not an image" in result.stderr and "skipped 2" in result.stdout
    data = load_dataset(tmp_path / "out/data.npz")
    assert (data.ids.tolist(), get_row_classes(data)) == (["b.png", "a.png"], ["cat|dog", "dog"])
    assert (data.captions.tolist(), data.class_vectors.shape) == (["red", "blue"], (2, 8))
    for view, items in (("image", data.paths), ("text", data.captions)):
        expected = load_encoder(data.encoders[view])(items)
        np.testing.assert_allclose(data.views[view], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("output", "message"),
    [("old.npz", "--overwrite"), ("new.mat", ".npz"), ("old.npz/new.npz", "cannot write")],
)
def test_launcher_validates_output_before_reading_input(tmp_path, launch, output, message):
    (tmp_path / "old.npz").write_text("existing contents")
    line = launch("embed", "--input=absent", f"--output={output}", fails=True, cwd=tmp_path)
    assert message in line
    assert (tmp_path / "old.npz").read_text() == "existing contents"


def test_embed_class_names_uses_query_prompt_and_rejects_numeric_names(tmp_path, tiny_bert):
    expected = load_encoder(tiny_bert)(["blue cat", "blue sea lion"])
    prompts = '{"prompts": {"query": "blue ", "document": "red "}}'
    (tiny_bert / "config_sentence_transformers.json").write_text(prompts)
    dataset = embed_class_names(read_csv(tmp_path, "text,labels\na,sea_lion\nb,cat"), tiny_bert)
    np.testing.assert_allclose(dataset.class_vectors, expected, atol=1e-5)
    with pytest.raises(InputError, match="--class_names"):
        embed_class_names(read_csv(tmp_path, "text,labels\na,3\nb,7"), tiny_bert)
