import csv


def test_the_list_names_its_rows_and_gives_reasons(dubito, regressor, new):
    rows = dubito("suggest", regressor[0], new, "--count", 5, "--goal", "min").rows
    with new.open(newline="") as file:
        source = list(csv.DictReader(file))
    assert [row["rank"] for row in rows] == list("12345")
    assert [row["id"] for row in rows] == [source[int(row["row"]) - 1]["id"] for row in rows]
    assert all(row["[bold]town"] == "Oslo" and float(row["area"]) < 45 for row in rows)
    bound = float(rows[0]["prediction"]) - 2 * float(rows[0]["epistemic_std"])
    assert abs(float(rows[0]["score"]) + bound) < 1


def test_a_class_is_sought_by_name_and_text_stays_text(dubito, classifier, new, tmp_path):
    out = tmp_path / "next.csv"
    options = "--target", "=LARGE", "--keep", "area", "--out", out
    assert dubito("suggest", classifier[0], new, *options).status == 0
    with out.open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 10 and "id" not in rows[0]
    assert rows[0]["prediction"] == "'=large"
    result = dubito("suggest", classifier[0], new, "--target", "huge")
    assert result.status == 1 and "'small'" in result.error


def test_a_short_table_is_listed_whole(dubito, regressor, new):
    result = dubito("suggest", regressor[0], new, "--count", 500, "--goal", "learn")
    assert len({row["row"] for row in result.rows}) == 200
    assert "only 200" in result.error
