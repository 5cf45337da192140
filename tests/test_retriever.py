import json

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from synthetic_data import make_clusters

import jhash
from jhash.indexing.text_arguments import read_indexed_vectors, read_query_vectors

FEATURES = make_clusters()[0]["image"]
COLOURS = {"red": (250, 10, 10), "green": (10, 250, 10), "blue": (10, 10, 250)}


class ColourEncoder:
    """Maps colour names, or images by their first pixel, into one space."""

    def __init__(self, view):
        self.view, self.spec = view, json.dumps({"name": f"colour-{view}"})

    def __call__(self, items, progress=iter):
        if self.view == "text":
            return np.float32([COLOURS[name] for name in items])
        return np.float32([np.asarray(Image.open(path))[0, 0] for path in items])


def write_images(directory, **colour_by_name):
    directory.mkdir()
    for name, colour in colour_by_name.items():
        Image.new("RGB", (4, 4), COLOURS[colour]).save(directory / f"{name}.png")
    return directory


def get_ids(hits):
    return [hit.id for hit in hits]


@pytest.fixture(scope="module")
def colour_model():
    model = jhash.fit(jhash.LSH(bits=64), jax.random.key(0), np.float32(list(COLOURS.values())))
    (hasher,) = model.hashers.values()
    views = "image", "text"
    return model.replace(
        hashers=dict.fromkeys(views, hasher), shapes=tuple((v, (3,)) for v in views)
    )


@pytest.fixture
def encoders():
    return {view: ColourEncoder(view) for view in ("image", "text")}


@pytest.fixture(scope="module")
def lsh_model():
    return jhash.fit(jhash.LSH(bits=64), jax.random.key(0), FEATURES)


def test_retriever_finds_images_by_text_image_and_id_after_reload(tmp_path, colour_model, encoders):
    directory = write_images(tmp_path / "images", a="red", b="green", c="blue", d="red")
    retriever = jhash.Retriever(colour_model, encoders=encoders)
    assert retriever.add_items(directory) == 4
    retriever.save_index(tmp_path / "index")
    retriever = jhash.Retriever.load_index(tmp_path / "index", encoders)
    (hits,) = retriever.search_items("green", "text", k=1)
    assert hits == [jhash.Hit("b.png", 0, "distance", {"path": str(directory / "b.png")})]
    assert get_ids(retriever.search_items([directory / "c.png"], "image", k=1)[0]) == ["c.png"]
    (hits,) = retriever.search_ids("d.png", options=jhash.SearchOptions(radius=0))
    assert get_ids(hits) == ["a.png", "d.png"]
    assert retriever.find_duplicates() == [hits]


def test_add_items_takes_lists_and_arrays(tmp_path, colour_model, encoders):
    retriever = jhash.Retriever(colour_model, encoders=encoders)
    with pytest.raises(jhash.InputError, match="view='text'"):
        retriever.add_items(["red"])
    retriever.add_items(["red", "green"], "text")
    retriever.add_items(np.float32(COLOURS["blue"]))
    hits = retriever.search_items(["green", "blue"], "text", k=1)
    assert [(hit.id, hit.details["caption"]) for (hit,) in hits] == [(1, "green"), (2, "")]
    path = write_images(tmp_path / "images", a="red") / "a.png"
    retriever = jhash.Retriever(colour_model, encoders=encoders)
    retriever.add_items([path], "image")
    assert get_ids(retriever.search_items("red", "text")[0]) == [str(path)]


def test_equal_relative_paths_in_two_directories_do_not_collide(tmp_path, colour_model, encoders):
    first = write_images(tmp_path / "first", a="red")
    second = write_images(tmp_path / "second", a="green", b="blue")
    retriever = jhash.Retriever(colour_model, encoders=encoders)
    retriever.add_items(first)
    retriever.add_items(second, upsert=True)
    assert retriever.index.ids.tolist() == ["a.png", str(second / "a.png"), "b.png"]
    for directory in first, second:
        with pytest.raises(jhash.InputError, match="twice"):
            retriever.add_items(directory)
    retriever.index.remove("a.png")
    retriever.add_items(second, upsert=True)
    assert retriever.index.ids.tolist() == [str(second / "a.png"), "b.png"]


def test_row_numbers_of_two_text_tables_do_not_collide(tmp_path, colour_model, encoders):
    (tmp_path / "a.csv").write_text("text\nred\ngreen\n")
    (tmp_path / "b.csv").write_text("text\nblue\n")
    retriever = jhash.Retriever(colour_model, encoders=encoders)
    retriever.add_items(tmp_path / "a.csv")
    with pytest.raises(jhash.InputError, match="upsert needs"):
        retriever.add_items(tmp_path / "b.csv", upsert=True)
    retriever.add_items(tmp_path / "b.csv")
    assert retriever.index.lookup([0, 1, 2])["caption"].tolist() == ["red", "green", "blue"]


def test_explicit_id_with_another_path_is_replaced_by_upsert(lsh_model):
    retriever = jhash.Retriever(lsh_model)
    for path in "/old/1.png", "/new/2.png":
        data = jhash.Dataset({"image": FEATURES[:1]}, ids=["sku1"], paths=[path])
        retriever.add_items(data, upsert=True)
    assert retriever.index.lookup(retriever.index.ids)["path"].tolist() == ["/new/2.png"]


def test_retriever_without_model_fits_one_and_searches_by_cosine(tmp_path):
    years = np.arange(len(FEATURES))
    jhash.save_dataset(tmp_path / "a.npz", jhash.Dataset({"image": FEATURES}, details={"y": years}))
    retriever = jhash.Retriever(store_vectors=True)
    retriever.add_items(tmp_path / "a.npz", bits=32)
    (hits,) = retriever.search_features(FEATURES[5], k=3)
    cosines = FEATURES @ FEATURES[5] / np.linalg.norm(FEATURES, axis=1)
    assert get_ids(hits) == np.argsort(-cosines)[:3].tolist()
    assert hits[0] == (5, pytest.approx(1), "cosine", {"y": 5})
    assert get_ids(retriever.search_ids([5], k=3)[0]) == get_ids(hits)
    options = jhash.SearchOptions(rescore="bits", metric="euclidean", where={"y": 9})
    (hits,) = retriever.search_features(FEATURES[5], options=options)
    distance = np.linalg.norm(FEATURES[9] - FEATURES[5])
    assert hits == [(9, pytest.approx(distance, rel=0.25), "euclidean", {"y": 9})]


def test_rescoring_by_id_uses_own_row_and_rejects_other_rows(lsh_model):
    retriever = jhash.Retriever(lsh_model)
    retriever.add_items(jhash.Dataset({"image": FEATURES}))
    retriever.index.remove([2])
    (hits,) = retriever.search_ids([7], 2, jhash.SearchOptions(rescore=FEATURES, shortlist=119))
    cosines = FEATURES @ FEATURES[7] / np.linalg.norm(FEATURES, axis=1)
    cosines[2] = -np.inf
    assert get_ids(hits) == np.argsort(-cosines)[:2].tolist()
    for vectors in FEATURES[::-1], FEATURES[:100]:
        with pytest.raises(jhash.InputError, match="not the indexed ones"):
            retriever.search_ids([7], 2, jhash.SearchOptions(rescore=vectors))


def test_vector_file_is_hashed_as_the_view_that_it_names(tmp_path, colour_model):
    image, text = np.float32([[1, 2, 3]]), np.float32([[4, 5, 6]])
    path = tmp_path / "items.npz"
    jhash.save_dataset(path, jhash.Dataset({"image": image, "text": text}, ids=["a"]))
    index = jhash.Index(jhash.encode(colour_model, image, "image"), model=colour_model)
    index.about["view"] = "image"
    np.testing.assert_array_equal(read_indexed_vectors(index, str(path)), image)
    assert read_query_vectors(index, str(path), None)[2] == "image"
    names, rows, view = read_query_vectors(index, f"{path}:text", None)
    assert (list(names), rows[:].tolist(), view) == (["a"], text.tolist(), "text")
    with pytest.raises(jhash.InputError, match="holds text features"):
        read_query_vectors(index, f"{path}:text", "image")
    index.model = colour_model.replace(hashers={"image": colour_model.hashers["image"]})
    with pytest.raises(jhash.InputError, match="holds text features"):
        read_query_vectors(index, f"{path}:text", None)


def test_stored_vectors_rescore_only_queries_of_their_view(colour_model):
    vectors = np.float32(list(COLOURS.values()))
    index = jhash.Index(jhash.encode(colour_model, vectors, "text"), model=colour_model)
    scores_from_bits, _ = index.search_vectors(vectors[0], view="image")
    index = jhash.Index(index.codes, model=colour_model, vectors=vectors)
    with pytest.raises(jhash.InputError, match="set index"):
        index.search_vectors(vectors[0], view="text")
    index.about["view"] = "text"
    assert index.search_vectors(vectors[0], view="text")[0][1] == pytest.approx(5100 / 62700)
    np.testing.assert_array_equal(
        index.search_vectors(vectors[0], view="image")[0], scores_from_bits
    )


def test_encoder_of_another_view_or_model_is_rejected(tmp_path, colour_model, encoders):
    directory = write_images(tmp_path / "images", a="red")
    with pytest.raises(jhash.InputError, match="has the view 'text'"):
        jhash.Retriever(colour_model, encoders={"image": encoders["text"]}).add_items(directory)
    model = colour_model.replace(encoders=(("image", json.dumps({"name": "other"})),))
    with pytest.raises(jhash.InputError, match="other"):
        jhash.Retriever(model, encoders=encoders).add_items(directory)


@pytest.mark.parametrize(
    "fields",
    [{"radius": 1, "rescore": "bits"}, {"rescore": "x"}, {"radius": 1, "metric": "cosine"}],
)
def test_contradictory_options_are_rejected(fields):
    with pytest.raises(jhash.InputError, match="rescor"):
        jhash.SearchOptions(**fields)


def write_parquet(path, **columns):
    row_count = len(columns["key"])
    pq.write_table(pa.table({"embedding": FEATURES[:row_count].tolist(), **columns}), path)
    return path


def test_upsert_reads_the_indexed_details_that_a_data_file_has(tmp_path, lsh_model):
    retriever = jhash.Retriever(lsh_model)
    path = write_parquet(tmp_path / "a.parquet", key=["a"], language=["en"], year=[1999])
    retriever.add_items(path, id_column="key", detail_columns=["language", "year"])
    path = write_parquet(tmp_path / "b.parquet", key=["a", "b"], Language=["fr", "de"], x=[1, 2])
    retriever.add_items(path, id_column="key", upsert=True)
    assert retriever.index.detail_names == ("language", "year")
    details = retriever.index.lookup(["a", "b"])
    assert (details["language"].tolist(), details["year"].tolist()) == (["fr", "de"], [1999, None])


def test_added_table_keeps_the_indexed_details_and_their_types(tmp_path, colour_model, encoders):
    (tmp_path / "a.csv").write_text("id,text,Zip,price,stock\na,red,00123,1.5,7\n")
    (tmp_path / "b.csv").write_text("id,text,Zip,price\nb,blue,12345,\n")
    retriever = jhash.Retriever(colour_model, encoders=encoders)
    retriever.add_items(tmp_path / "a.csv", detail_columns=["Zip", "price", "stock"])
    retriever.add_items(tmp_path / "b.csv")
    ((hit,),) = retriever.search_ids("b", k=1)
    assert hit.details == {"caption": "blue", "Zip": "12345", "price": None, "stock": None}


def test_row_without_id_is_rejected(tmp_path, lsh_model, colour_model, encoders):
    path = write_parquet(tmp_path / "a.parquet", key=[7, None])
    with pytest.raises(jhash.InputError, match="row 1 has no id"):
        jhash.Retriever(lsh_model).add_items(path, id_column="key")
    (tmp_path / "a.csv").write_text("id,text\n7,red\n,blue\n")
    with pytest.raises(jhash.InputError, match=r"row 1 of .* has no id"):
        jhash.Retriever(colour_model, encoders=encoders).add_items(tmp_path / "a.csv", upsert=True)


def test_add_items_takes_one_jax_vector_and_an_empty_batch(lsh_model):
    retriever = jhash.Retriever(lsh_model)
    batches = jax.numpy.asarray(FEATURES[0]), [], FEATURES[:0]
    assert [retriever.add_items(batch) for batch in batches] == [1, 0, 0]


def test_model_is_saved_with_an_index_that_had_none(tmp_path, lsh_model):
    codes = jhash.encode(lsh_model, FEATURES)
    jhash.Retriever(lsh_model, jhash.Index(codes)).save_index(tmp_path / "index")
    retriever = jhash.Retriever.load_index(tmp_path / "index")
    assert retriever.search_features(FEATURES[3], k=1)[0][0].score == 0
    with pytest.raises(jhash.InputError, match="4 bytes a row"):
        jhash.Retriever(lsh_model, jhash.Index(codes[:, :4]))


def test_vectors_that_the_model_does_not_take_are_rejected(lsh_model):
    codes = jhash.encode(lsh_model, FEATURES)
    with pytest.raises(jhash.InputError, match="vectors has shape"):
        jhash.Index(codes, model=lsh_model, vectors=FEATURES[:, :3])
    with pytest.raises(jhash.InputError, match="vectors has shape"):
        jhash.Index(codes[:0], model=lsh_model).add(codes, vectors=FEATURES[:, :3])


def test_row_numbers_of_an_embedded_table_cannot_be_upserted(tmp_path, colour_model, encoders):
    def embed_table(text):
        (tmp_path / "a.csv").write_text(text)
        return jhash.embed(jhash.read_collection(tmp_path / "a.csv"), None, encoders["text"])

    retriever = jhash.Retriever(colour_model)
    retriever.add_items(embed_table("text\nred\ngreen\n"))
    with pytest.raises(jhash.InputError, match="row numbers"):
        retriever.add_items(embed_table("text\nblue\n"), upsert=True)
    assert retriever.index.lookup([0, 1])["caption"].tolist() == ["red", "green"]
    retriever = jhash.Retriever(colour_model)
    for colour in "red", "blue":
        retriever.add_items(embed_table(f"id,text\n0,{colour}\n"), upsert=True)
    assert retriever.index.lookup("0")["caption"].tolist() == ["blue"]
