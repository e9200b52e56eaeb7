-- Rewrites lines as an instruction says. The old text goes along as the prediction, so what is kept comes quickly.

local daemon = require("tokend.daemon")

local M = {}

local namespace = vim.api.nvim_create_namespace("tokend-rewrite")
local running = {} -- a set of cancel functions

local PROMPT = "```%s\n%s\n```\n\nRewrite the text above as follows: %s\nAnswer with the rewritten text alone."

-- Models put code between fences, often with a sentence around them.
local function unwrap(answer, original)
  local fenced = not original:find("```", 1, true) and answer:match("```[^\n]*\n(.-)\n%s*```")
  return fenced or answer:match("^%s*```[^\n]*\n(.*)\n```%s*$") or answer:gsub("^\n+", ""):gsub("%s+$", "")
end

-- Replaces `lines`, which should begin at row `first`, unless they were edited in the meantime.
local function apply(buffer, first, lines, text)
  if not first or not vim.deep_equal(lines, vim.api.nvim_buf_get_lines(buffer, first, first + #lines, false)) then
    vim.fn.setreg('"', text, "l")
    return daemon.report("the lines changed during the rewrite, so it is in the unnamed register instead")
  end
  vim.api.nvim_buf_set_lines(buffer, first, first + #lines, false, vim.split(text, "\n", { plain = true }))
end

-- `first` and `last` count from 1, as in a command's range.
function M.start(first, last, instruction)
  local buffer = vim.api.nvim_get_current_buf()
  local lines = vim.api.nvim_buf_get_lines(buffer, first - 1, last, true)
  local original = table.concat(lines, "\n")
  local label = { virt_text = { { "rewriting...", "TokendGhost" } } }
  local mark = vim.api.nvim_buf_set_extmark(buffer, namespace, first - 1, 0, label)

  local function take_mark()
    if vim.api.nvim_buf_is_loaded(buffer) then
      local row = vim.api.nvim_buf_get_extmark_by_id(buffer, namespace, mark, {})[1]
      vim.api.nvim_buf_del_extmark(buffer, namespace, mark)
      return row
    end
  end

  local cancel, failure
  cancel, failure = daemon.send({
    op = "generate",
    priority = "interactive",
    messages = { { role = "user", content = PROMPT:format(vim.bo.filetype, original, instruction) } },
    template_args = { enable_thinking = false },
    prediction = original,
    max_tokens = #original + 256, -- a token for each byte leaves room for the text to grow severalfold
  }, function(event)
    if event.event == "token" then
      return
    end
    running[cancel] = nil
    local row = take_mark()
    if event.event == "error" then
      daemon.report(event.message)
    elseif event.finish == "eos" then
      apply(buffer, row, lines, (unwrap(event.content or event.text, original)))
    elseif event.finish ~= "cancelled" then
      daemon.report(("the rewrite was cut short (%s), so nothing was changed"):format(event.finish))
    end
  end)
  if cancel then
    running[cancel] = true
  else
    take_mark()
    daemon.report(failure)
  end
end

function M.cancel()
  for cancel in pairs(running) do
    cancel()
  end
end

return M
