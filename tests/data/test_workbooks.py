"""Tables in .xlsx workbooks."""

import zipfile

import openpyxl
import pandas as pd
import pytest
from table_helpers import make_customers, make_noise, read_table, write_table

from fwdfwd import DataError


def test_cells_merged_down_a_column_fill_each_row():
    table = make_customers(12).sort_values("churn")
    table.set_index(["churn", "customer_id"]).to_excel("merged.xlsx", startrow=2, startcol=1)
    assert read_table("merged.xlsx").main.fingerprint == read_table(table).main.fingerprint


def test_workbook_uses_the_visible_sheet_with_the_table():
    table = make_noise(30)
    with pd.ExcelWriter("t.xlsx") as writer:
        pd.DataFrame({"Notes": ["None"]}).to_excel(writer, sheet_name="Cover", index=False)
        table[:20].to_excel(writer, sheet_name="Old", index=False)
        table[20:].to_excel(writer, sheet_name="New", index=False)
        writer.sheets["Old"].sheet_state = "hidden"
    assert read_table("t.xlsx").main.y.tolist() == table.churn[20:].tolist()


def test_workbook_keeps_times_beside_midnight():
    times = pd.to_datetime(["2024-01-01 00:00", "2024-01-02 10:30"])
    table = pd.DataFrame({"time": times, "churn": ["x", "y"]})
    actual = read_table(write_table(table, "t.xlsx")).main.x.numbers[:, 0]
    assert actual.tolist() == [time.timestamp() for time in times]


def test_formula_without_a_result_is_rejected():
    table = make_noise(5).assign(total="=A2+B2")
    with pytest.raises(DataError, match=r"Cell J2 .* no stored result"):
        read_table(write_table(table, "t.xlsx"))


def test_workbook_that_would_expand_enormously_is_rejected():
    book = openpyxl.Workbook()
    book.active["A1"] = "churn"
    book.active["XFD1000000"] = "stray"
    book.save("far.xlsx")
    with pytest.raises(DataError, match="spans 1,000,000 rows"):
        read_table("far.xlsx")
    with zipfile.ZipFile("big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", b" " * 1000)
        archive.filelist[0].file_size = 1 << 40
    with pytest.raises(DataError, match="expands to over"):
        read_table("big.xlsx")
