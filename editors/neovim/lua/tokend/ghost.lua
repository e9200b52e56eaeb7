-- The suggestion on screen.

local M = {}

local namespace = vim.api.nvim_create_namespace("tokend-ghost")
local shown -- { place, text }

-- Where the cursor is, with the text of its line on either side. Rows count from 0.
function M.place()
  local row, column = unpack(vim.api.nvim_win_get_cursor(0))
  local line = vim.api.nvim_get_current_line()
  return {
    buffer = vim.api.nvim_get_current_buf(),
    row = row - 1,
    before = line:sub(1, column),
    after = line:sub(column + 1),
  }
end

function M.text()
  return shown and shown.text
end

function M.hide()
  if shown and vim.api.nvim_buf_is_valid(shown.place.buffer) then
    vim.api.nvim_buf_clear_namespace(shown.place.buffer, namespace, 0, -1)
  end
  shown = nil
end

local function chunk(text, highlight)
  return { (text:gsub("\t", (" "):rep(vim.bo.tabstop))), highlight }
end

function M.show(place, text)
  M.hide()
  if not text:find("%S") then
    return
  end
  shown = { place = place, text = text }
  local lines = vim.split(text, "\n", { plain = true })
  local mark = { virt_text = { chunk(lines[1], "TokendGhost") }, virt_text_pos = "inline", virt_lines = {} }
  if vim.fn.has("nvim-0.10") == 0 then -- older ones can only draw over the line, so its rest is drawn again
    mark.virt_text_pos = "overlay"
    table.insert(mark.virt_text, chunk(place.after, "Normal"))
  end
  for index = 2, #lines do
    table.insert(mark.virt_lines, { chunk(lines[index], "TokendGhost") })
  end
  vim.api.nvim_buf_set_extmark(place.buffer, namespace, place.row, #place.before, mark)
end

-- Inserts the suggestion, and returns whether there was one for this very place.
function M.accept()
  local accepted = shown
  M.hide()
  if not accepted or not vim.deep_equal(accepted.place, M.place()) then
    return false
  end
  local row, column = accepted.place.row, #accepted.place.before
  local lines = vim.split(accepted.text, "\n", { plain = true })
  vim.api.nvim_buf_set_text(0, row, column, row, column, lines)
  vim.api.nvim_win_set_cursor(0, { row + #lines, (#lines == 1 and column or 0) + #lines[#lines] })
  return true
end

return M
