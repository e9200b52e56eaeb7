-- What is drawn at the cursor: the suggestion, or a sign that one is on its way.

local M = {}

local namespace = vim.api.nvim_create_namespace("tokend-ghost")
local waiting_namespace = vim.api.nvim_create_namespace("tokend-waiting")
local drawn_in -- a buffer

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

-- Virtual text has no tab stops.
function M.chunk(buffer, text, highlight)
  return { (text:gsub("\t", (" "):rep(vim.bo[buffer].tabstop))), highlight }
end

function M.hide()
  if drawn_in and vim.api.nvim_buf_is_valid(drawn_in) then
    vim.api.nvim_buf_clear_namespace(drawn_in, namespace, 0, -1)
    vim.api.nvim_buf_clear_namespace(drawn_in, waiting_namespace, 0, -1)
  end
  drawn_in = nil
end

function M.show(place, text)
  M.hide()
  drawn_in = place.buffer
  local lines = vim.split(text, "\n", { plain = true })
  local mark = { virt_text = { M.chunk(place.buffer, lines[1], "TokendGhost") }, virt_text_pos = "inline" }
  if vim.fn.has("nvim-0.10") == 0 then -- older ones can only draw over the line, so its rest is drawn again
    mark.virt_text_pos = "overlay"
    table.insert(mark.virt_text, M.chunk(place.buffer, place.after, "Normal"))
  end
  mark.virt_lines = {}
  for index = 2, #lines do
    table.insert(mark.virt_lines, { M.chunk(place.buffer, lines[index], "TokendGhost") })
  end
  vim.api.nvim_buf_set_extmark(place.buffer, namespace, place.row, #place.before, mark)
end

function M.show_waiting(place, label)
  M.hide()
  drawn_in = place.buffer
  local mark = { virt_text = { { label, "TokendWaiting" } } }
  vim.api.nvim_buf_set_extmark(place.buffer, waiting_namespace, place.row, 0, mark)
end

return M
